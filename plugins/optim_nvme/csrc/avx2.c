/* The update for x86-64 CPUs with AVX2: portable.c's arithmetic, with hardware casts and prefetching.
 *
 * This keeps up with memory, so wider vectors would gain nothing.
 */
#include "update.h"

#ifdef HAS_AVX2
#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))
#define LANES 8
/* The fp32 elements in a cache line. */
#define LINE 16
/* How many elements ahead to fetch. The CPU's own prefetcher stops at the end of every page. */
#define AHEAD 96

AVX2 INLINE __m256 load_grad(const void *grad, int64_t i, enum format format) {
    if (format == FP32) return _mm256_loadu_ps((const float *)grad + i);
    __m128i halves = _mm_loadu_si128((const __m128i *)((const uint16_t *)grad + i));
    if (format == FP16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/* Each bf16 is in the lower half of its lane. */
AVX2 INLINE __m256i round_to_bf16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    /* All ones is a NaN. */
    __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    return _mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16);
}

/* The copy is only written. An ordinary store would read it from memory first; a streaming one does not. */
AVX2 INLINE void store_low(uint16_t *low, __m256 first, __m256 second, enum format format) {
    if (format == FP16) {
        _mm_stream_si128((__m128i *)low, _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
        _mm_stream_si128((__m128i *)(low + LANES), _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
    } else {
        /* Packing interleaves the quarters of the two vectors. */
        __m256i packed = _mm256_packus_epi32(round_to_bf16(first), round_to_bf16(second));
        _mm256_stream_si256((__m256i *)low, _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
    }
}

AVX2 INLINE __m256 update_lanes(const struct update *u, int64_t i, enum format grad_format) {
    __m256 w = _mm256_loadu_ps(u->weight + i);
    __m256 m = _mm256_loadu_ps(u->exp_avg + i);
    __m256 v = _mm256_loadu_ps(u->exp_avg_sq + i);
    __m256 g = load_grad(u->grad, i, grad_format) * u->grad_scale;

    if (u->l2_penalty != 0.0f) g += u->l2_penalty * w;
    m = (starts_from_average(u) ? m : g) + lerp_distance(u) * (g - m);
    v = u->beta2 * v + u->one_minus_beta2 * g * g;
    w = w * u->weight_factor - u->step_size * m / (_mm256_sqrt_ps(v) * u->sqrt_factor + u->eps);

    _mm256_storeu_ps(u->weight + i, w);
    _mm256_storeu_ps(u->exp_avg + i, m);
    _mm256_storeu_ps(u->exp_avg_sq + i, v);
    return w;
}

/* A prefetch beyond an array is harmless, but a pointer beyond it is undefined: hence the integers. */
AVX2 INLINE void prefetch(const void *array, int64_t i, int64_t width) {
    __builtin_prefetch((const void *)((uintptr_t)array + (i + AHEAD) * width));
}

AVX2 INLINE void sweep(const struct update u, int64_t begin, int64_t end, enum format grad_format,
                       enum format low_format) {
    for (int64_t i = begin; i < end; i += LINE) {
        prefetch(u.weight, i, 4);
        prefetch(u.exp_avg, i, 4);
        prefetch(u.exp_avg_sq, i, 4);
        prefetch(u.grad, i, grad_format == FP32 ? 4 : 2);
        __m256 first = update_lanes(&u, i, grad_format);
        __m256 second = update_lanes(&u, i + LANES, grad_format);
        if (low_format != FP32) store_low(u.low + i, first, second, low_format);
    }
}

AVX2 void update_avx2(const struct update *u, int64_t begin, int64_t end) {
    /* Streaming stores need 32-byte alignment, and a shard may start anywhere. */
    const int64_t skip = u->low ? (int64_t)(-(uintptr_t)(u->low + begin) % 32 / sizeof *u->low) : 0;
    const int64_t body = begin + skip < end ? begin + skip : end;
    const int64_t tail = end - (end - body) % LINE;
    update_portable(u, begin, body);
    SWEEP(sweep, u, body, tail);
    update_portable(u, tail, end);
    /* Nor are they ordered: without a fence, another thread could still see the old copy. */
    _mm_sfence();
}

int cpu_has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    /* Older compilers cannot be asked about F16C. */
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif
