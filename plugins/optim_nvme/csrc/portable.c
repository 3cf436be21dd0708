/* The update for any CPU, written so that the compiler vectorises it. */
#include "arithmetic.h"

INLINE void sweep_arrays(const struct update u, int64_t begin, int64_t end, enum format grad_format,
                         enum format low_format, float *restrict weight, const void *restrict grad,
                         float *restrict exp_avg, float *restrict exp_avg_sq, uint16_t *restrict low) {
    const struct choices chosen = choices_of(&u);
    for (int64_t i = begin; i < end; i++) {
        struct element e = {weight[i], exp_avg[i], exp_avg_sq[i], 0.0f};
        e = updated(&u, chosen, e, load(grad, i, grad_format));
        store(weight, low, i, e.weight, low_format);
        exp_avg[i] = e.exp_avg;
        exp_avg_sq[i] = e.exp_avg_sq;
    }
}

/* Compilers trust `restrict` on parameters only. */
INLINE void sweep(const struct update u, int64_t begin, int64_t end, enum format grad_format, enum format low_format) {
    sweep_arrays(u, begin, end, grad_format, low_format, u.weight, u.grad, u.exp_avg, u.exp_avg_sq, u.low);
}

void update_portable(const struct update *u, int64_t begin, int64_t end) { SWEEP(sweep, u, begin, end); }
