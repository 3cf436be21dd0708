/* What the updates for AVX2 share: arithmetic.h's steps on eight elements, with hardware casts and prefetching. */
#ifndef ZCORE_LANES_H
#define ZCORE_LANES_H

#include <immintrin.h>

#include "update.h"

#define AVX2 __attribute__((target("avx2,f16c")))
#define LANES 8
/* The fp32 elements in a cache line. */
#define LINE 16
/* How many elements ahead to fetch. The CPU's own prefetcher stops at the end of every page. */
#define AHEAD 96

AVX2 INLINE __m256 widened(const void *array, int64_t i, enum format format) {
    if (format == FP32) return _mm256_loadu_ps((const float *)array + i);
    __m128i halves = _mm_loadu_si128((const __m128i *)((const uint16_t *)array + i));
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

/* Sixteen weights in a 16-bit format. */
AVX2 INLINE __m256i narrowed(__m256 first, __m256 second, enum format format) {
    if (format == FP16)
        return _mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
    /* Packing interleaves the quarters of the two vectors. */
    __m256i packed = _mm256_packus_epi32(round_to_bf16(first), round_to_bf16(second));
    return _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
}

struct lanes {
    __m256 weight;
    __m256 exp_avg;
    __m256 exp_avg_sq;
    /* The square root of that. */
    __m256 root;
};

/* Stores the new weights too. The moments are the caller's to store. */
AVX2 INLINE struct lanes update_lanes(const struct update *u, int64_t i, __m256 m, __m256 v, enum format grad_format) {
    __m256 w = _mm256_loadu_ps(u->weight + i);
    __m256 g = widened(u->grad, i, grad_format) * u->grad_scale;

    if (u->l2_penalty != 0.0f) g += u->l2_penalty * w;
    m = (starts_from_average(u) ? m : g) + lerp_distance(u) * (g - m);
    v = u->beta2 * v + u->one_minus_beta2 * g * g;
    __m256 root = _mm256_sqrt_ps(v);
    w = w * u->weight_factor - u->step_size * m / (root * u->sqrt_factor + u->eps);

    _mm256_storeu_ps(u->weight + i, w);
    return (struct lanes){w, m, v, root};
}

/* A prefetch beyond an array is harmless, but a pointer beyond it is undefined: hence the integers. */
AVX2 INLINE void prefetch(const void *array, int64_t i, int64_t width) {
    __builtin_prefetch((const void *)((uintptr_t)array + (i + AHEAD) * width));
}

#endif
