/* The update for any CPU, written so that the compiler vectorises it. */
#include "convert.h"
#include "update.h"

INLINE void sweep_arrays(const struct update u, int64_t begin, int64_t end, enum format grad_format,
                         enum format low_format, float *restrict weight, const void *restrict grad,
                         float *restrict exp_avg, float *restrict exp_avg_sq, uint16_t *restrict low) {
    const int from_average = starts_from_average(&u);
    const float distance = lerp_distance(&u);
    /* A penalty of zero times an infinite weight would put NaN in the moments. */
    const int penalised = u.l2_penalty != 0.0f;

    for (int64_t i = begin; i < end; i++) {
        float g = grad_format == FP32   ? ((const float *)grad)[i]
                  : grad_format == BF16 ? from_bf16(((const uint16_t *)grad)[i])
                                        : from_fp16(((const uint16_t *)grad)[i]);
        float w = weight[i], m = exp_avg[i], v = exp_avg_sq[i];

        /* Masks, not branches: GCC does not vectorise a loop with conditional arithmetic. */
        g = g * u.grad_scale + u.l2_penalty * float_of(choose(penalised, bits_of(w), 0));
        m = float_of(choose(from_average, bits_of(m), bits_of(g))) + distance * (g - m);
        v = u.beta2 * v + u.one_minus_beta2 * g * g;
        w = w * u.weight_factor - u.step_size * m / (__builtin_sqrtf(v) * u.sqrt_factor + u.eps);

        weight[i] = w;
        exp_avg[i] = m;
        exp_avg_sq[i] = v;
        if (low_format == BF16) low[i] = to_bf16(w);
        if (low_format == FP16) low[i] = to_fp16(w);
    }
}

/* Compilers trust `restrict` on parameters only. */
INLINE void sweep(const struct update u, int64_t begin, int64_t end, enum format grad_format, enum format low_format) {
    sweep_arrays(u, begin, end, grad_format, low_format, u.weight, u.grad, u.exp_avg, u.exp_avg_sq, u.low);
}

void update_portable(const struct update *u, int64_t begin, int64_t end) { SWEEP(sweep, u, begin, end); }
