/* The kernel's interface, and what its two implementations share. */
#ifndef ZCORE_UPDATE_H
#define ZCORE_UPDATE_H

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

/* _library.py mirrors the version, the formats and the struct. Change them together. */
#define ABI_VERSION 2

/* CODED is for the moments alone. Each BLOCK of them then has a scale, and a byte for each. */
enum format { FP32, BF16, FP16, CODED };
#define BLOCK 256

struct update {
    /* `size` elements each; no two overlap; `low` may be null. */
    float *weight;
    const void *grad;
    void *exp_avg;
    void *exp_avg_sq;
    uint16_t *low;
    int64_t size;
    int32_t grad_format;
    int32_t low_format;
    int32_t state_format;
    uint32_t dither;
    float grad_scale;
    float l2_penalty;
    float weight_factor;
    float one_minus_beta1;
    float beta2;
    float one_minus_beta2;
    float sqrt_factor;
    float eps;
    float step_size;
};

/* Calls `sweep` with constant formats, so that each pair gets a loop of its own. As the second, FP32 means no copy. */
#define SWEEP_FROM(sweep, u, begin, end, grad_format)                        \
    (!(u)->low                 ? sweep(*(u), begin, end, grad_format, FP32)  \
     : (u)->low_format == BF16 ? sweep(*(u), begin, end, grad_format, BF16)  \
                               : sweep(*(u), begin, end, grad_format, FP16))
#define SWEEP(sweep, u, begin, end)                                          \
    ((u)->grad_format == FP32   ? SWEEP_FROM(sweep, u, begin, end, FP32)     \
     : (u)->grad_format == BF16 ? SWEEP_FROM(sweep, u, begin, end, BF16)     \
                                : SWEEP_FROM(sweep, u, begin, end, FP16))

/* As torch.lerp does, move from the nearer end: with beta1 = 0 the average is the gradient exactly. */
INLINE int starts_from_average(const struct update *u) { return u->one_minus_beta1 < 0.5f; }

INLINE float lerp_distance(const struct update *u) {
    return starts_from_average(u) ? u->one_minus_beta1 : u->one_minus_beta1 - 1.0f;
}

/* Each updates the elements [begin, end), and gives the same bits for every number as its twin for AVX2. */
void update_portable(const struct update *u, int64_t begin, int64_t end);
/* For moments that are not FP32. `begin` is a multiple of BLOCK. */
void update_small_portable(const struct update *u, int64_t begin, int64_t end);

#if defined(__x86_64__) && !defined(ZCORE_PORTABLE)
#define HAS_AVX2
void update_avx2(const struct update *u, int64_t begin, int64_t end);
void update_small_avx2(const struct update *u, int64_t begin, int64_t end);
int cpu_has_avx2(void);
#endif

#endif
