/* Adam for one element, written so that the compiler vectorises a loop over it. */
#ifndef ZCORE_ARITHMETIC_H
#define ZCORE_ARITHMETIC_H

#include "convert.h"
#include "update.h"

struct element {
    float weight;
    float exp_avg;
    float exp_avg_sq;
    /* The square root of that. It is only a result. */
    float root;
};

INLINE float load(const void *grad, int64_t i, enum format format) {
    return format == FP32   ? ((const float *)grad)[i]
           : format == BF16 ? from_bf16(((const uint16_t *)grad)[i])
                            : from_fp16(((const uint16_t *)grad)[i]);
}

INLINE void store(float *weight, uint16_t *low, int64_t i, float value, enum format low_format) {
    weight[i] = value;
    if (low_format == BF16) low[i] = to_bf16(value);
    if (low_format == FP16) low[i] = to_fp16(value);
}

/* Made before the loop, which must have no branches. */
struct choices {
    int penalised;
    int from_average;
    float distance;
};

INLINE struct choices choices_of(const struct update *u) {
    return (struct choices){u->l2_penalty != 0.0f, starts_from_average(u), lerp_distance(u)};
}

INLINE struct element updated(const struct update *u, struct choices chosen, struct element e, float g) {
    /* Masks, not branches: GCC does not vectorise a loop with conditional arithmetic.
     * A penalty of zero times an infinite weight would put NaN in the moments. */
    g = g * u->grad_scale + u->l2_penalty * float_of(choose(chosen.penalised, bits_of(e.weight), 0));
    const float start = float_of(choose(chosen.from_average, bits_of(e.exp_avg), bits_of(g)));
    e.exp_avg = start + chosen.distance * (g - e.exp_avg);
    e.exp_avg_sq = u->beta2 * e.exp_avg_sq + u->one_minus_beta2 * g * g;
    e.root = __builtin_sqrtf(e.exp_avg_sq);
    e.weight = e.weight * u->weight_factor - u->step_size * e.exp_avg / (e.root * u->sqrt_factor + u->eps);
    return e;
}

#endif
