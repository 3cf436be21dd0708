/* small.c for x86-64 CPUs with AVX2. Rounded values are worked on in 16-bit lanes, sixteen at a time. */
#include "small.h"

#ifdef HAS_AVX2
#include "lanes.h"

#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))
#define STORE(address, value) _mm256_storeu_si256((__m256i *)(address), value)

/* One step's `dither` for each place of a block, and for each moment. */
struct dithers {
    uint32_t first[BLOCK];
    uint32_t second[BLOCK];
};

/* The shift keeps the sign, so that the result can be packed. */
AVX2 INLINE __m256i rounded(__m256 values, const uint32_t *dithers, int bits) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_castps_si256(values), LOAD(dithers)), FRACTION_BITS - bits);
}

AVX2 INLINE __m256i dithered_bf16(__m256 first, __m256 second, const uint32_t *dithers) {
    __m256i nan = _mm256_packs_epi32(_mm256_castps_si256(_mm256_cmp_ps(first, first, _CMP_UNORD_Q)),
                                     _mm256_castps_si256(_mm256_cmp_ps(second, second, _CMP_UNORD_Q)));
    __m256i both = _mm256_packs_epi32(rounded(first, dithers, BF16_BITS), rounded(second, dithers + LANES, BF16_BITS));
    /* All ones is a NaN. Packing has interleaved the quarters. */
    return _mm256_permute4x64_epi64(_mm256_or_si256(both, nan), _MM_SHUFFLE(3, 1, 2, 0));
}

AVX2 INLINE void update_bf16(const struct update *u, const struct dithers *dithers, int64_t first,
                             enum format grad_format, enum format low_format) {
    uint16_t *exp_avg = u->exp_avg, *exp_avg_sq = u->exp_avg_sq;
    for (int32_t place = 0; place < BLOCK; place += LINE) {
        const int64_t i = first + place, j = i + LANES;
        prefetch(u->weight, i, 4);
        prefetch(u->grad, i, grad_format == FP32 ? 4 : 2);
        prefetch(exp_avg, i, 2);
        prefetch(exp_avg_sq, i, 2);
        struct lanes a = update_lanes(u, i, widened(exp_avg, i, BF16), widened(exp_avg_sq, i, BF16), grad_format);
        struct lanes b = update_lanes(u, j, widened(exp_avg, j, BF16), widened(exp_avg_sq, j, BF16), grad_format);
        if (low_format != FP32) STORE(u->low + i, narrowed(a.weight, b.weight, low_format));
        STORE(exp_avg + i, dithered_bf16(a.exp_avg, b.exp_avg, dithers->first + place));
        STORE(exp_avg_sq + i, dithered_bf16(a.exp_avg_sq, b.exp_avg_sq, dithers->second + place));
    }
}

/* A first moment's code is an fp16 without the top bit of its exponent and the last seven of its fraction. */
AVX2 INLINE __m256 averages_of(const uint8_t *codes) {
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)codes)), 10 - AVERAGE_BITS);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(1 << 14), halves));
}

AVX2 INLINE __m256 squares_of(const uint8_t *codes) {
    __m256i wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)codes));
    __m256i shifted = _mm256_slli_epi32(wide, FRACTION_BITS - ROOT_BITS);
    __m256 roots = _mm256_castsi256_ps(_mm256_add_epi32(shifted, _mm256_set1_epi32(CODE_TO_FP32)));
    return roots * roots;
}

AVX2 INLINE __m256i magnitudes(__m256i values, int bits) {
    return _mm256_and_si256(values, _mm256_set1_epi16((int16_t)magnitude_mask(bits)));
}

AVX2 INLINE int32_t largest_of(__m256i values) {
    __m128i half = _mm_max_epu16(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
    /* There is an instruction only for the least. */
    return ~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(half, _mm_set1_epi16(-1)))) & 0xffff;
}

/* Bytes that have been packed twice. */
AVX2 INLINE __m256i in_order(__m256i bytes) {
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

AVX2 INLINE __m256i codes_of(const __m256i *pair, int32_t base, int bits) {
    const __m256i bases = _mm256_set1_epi16((int16_t)base);
    return _mm256_packus_epi16(_mm256_sub_epi16(magnitudes(pair[0], bits), bases),
                               _mm256_sub_epi16(magnitudes(pair[1], bits), bases));
}

AVX2 INLINE void update_coded(const struct update *u, const struct dithers *dithers, int64_t first,
                              enum format grad_format, enum format low_format) {
    uint8_t *exp_avg = block_at(u->exp_avg, first), *exp_avg_sq = block_at(u->exp_avg_sq, first);
    uint8_t *m = exp_avg + SCALE_BYTES, *v = exp_avg_sq + SCALE_BYTES;
    const float m_scale = scale_of(exp_avg), v_scale = scale_of(exp_avg_sq);
    __m256i averages[BLOCK / LINE], roots[BLOCK / LINE];
    __m256i largest_average = _mm256_setzero_si256(), largest_root = _mm256_setzero_si256();

    for (int32_t line = 0; line < BLOCK / LINE; line++) {
        const int32_t p = line * LINE, q = p + LANES;
        const int64_t i = first + p, j = first + q;
        prefetch(u->weight, i + BLOCK, 4);
        prefetch(u->grad, i + BLOCK, grad_format == FP32 ? 4 : 2);
        prefetch(m, p + BLOCK, 1);
        prefetch(v, p + BLOCK, 1);
        struct lanes a = update_lanes(u, i, averages_of(m + p) * m_scale, squares_of(v + p) * v_scale, grad_format);
        struct lanes b = update_lanes(u, j, averages_of(m + q) * m_scale, squares_of(v + q) * v_scale, grad_format);
        if (low_format != FP32) STORE(u->low + i, narrowed(a.weight, b.weight, low_format));
        averages[line] = _mm256_packs_epi32(rounded(a.exp_avg, dithers->first + p, AVERAGE_BITS),
                                            rounded(b.exp_avg, dithers->first + q, AVERAGE_BITS));
        roots[line] = _mm256_packs_epi32(rounded(a.root, dithers->second + p, ROOT_BITS),
                                         rounded(b.root, dithers->second + q, ROOT_BITS));
        largest_average = _mm256_max_epu16(largest_average, magnitudes(averages[line], AVERAGE_BITS));
        largest_root = _mm256_max_epu16(largest_root, magnitudes(roots[line], ROOT_BITS));
    }

    const int32_t average_base = set_scale(exp_avg, largest_of(largest_average), AVERAGE_BITS);
    const int32_t root_base = set_scale(exp_avg_sq, largest_of(largest_root), ROOT_BITS);
    for (int32_t line = 0; line < BLOCK / LINE; line += 2) {
        __m256i codes = codes_of(averages + line, average_base, AVERAGE_BITS);
        codes = _mm256_and_si256(codes, _mm256_cmpgt_epi8(codes, _mm256_set1_epi8((1 << AVERAGE_BITS) - 1)));
        __m256i signs = _mm256_packs_epi16(averages[line], averages[line + 1]);
        signs = _mm256_and_si256(signs, _mm256_set1_epi8(INT8_MIN));
        STORE(m + line * LINE, in_order(_mm256_or_si256(codes, signs)));
        STORE(v + line * LINE, in_order(codes_of(roots + line, root_base, ROOT_BITS)));
    }
}

AVX2 INLINE void sweep(const struct update u, int64_t begin, int64_t end, enum format grad_format,
                       enum format low_format) {
    const int in_bf16 = u.state_format == BF16;
    struct dithers dithers;
    for (int32_t place = 0; place < BLOCK; place++) {
        dithers.first[place] = in_bf16 ? dither(&u, place, BF16_BITS) : dither(&u, place, AVERAGE_BITS);
        dithers.second[place] = in_bf16 ? dither(&u, place, BF16_BITS) : dither(&u, place, ROOT_BITS);
    }
    for (int64_t first = begin; first < end; first += BLOCK) {
        if (in_bf16)
            update_bf16(&u, &dithers, first, grad_format, low_format);
        else
            update_coded(&u, &dithers, first, grad_format, low_format);
    }
}

AVX2 void update_small_avx2(const struct update *u, int64_t begin, int64_t end) {
    const int64_t tail = end - (end - begin) % BLOCK;
    SWEEP(sweep, u, begin, tail);
    update_small_portable(u, tail, end);
}
#endif
