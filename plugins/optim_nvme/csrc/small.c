/* The update of small moments for any CPU, written so that the compiler vectorises it.
 *
 * A block is decoded, updated and encoded while it is in the cache, so memory is passed over once.
 */
#include "small.h"

#include "arithmetic.h"

INLINE int32_t larger(int32_t one, int32_t other) { return one > other ? one : other; }

/* The sign, the exponent and that many bits of the fraction. */
INLINE int32_t rounded(const struct update *u, float value, int32_t place, int bits) {
    return (int32_t)((bits_of(value) + dither(u, place, bits)) >> (FRACTION_BITS - bits));
}

INLINE uint16_t dithered_bf16(const struct update *u, float value, int32_t place) {
    return (uint16_t)choose(value != value, 0x7fc0, (uint32_t)rounded(u, value, place, BF16_BITS));
}

INLINE uint32_t fp32_of(uint32_t code, int bits) { return (code << (FRACTION_BITS - bits)) + CODE_TO_FP32; }

INLINE void update_bf16(const struct update u, int64_t first, int32_t count, enum format grad_format,
                        enum format low_format, float *restrict weight, const void *restrict grad,
                        uint16_t *restrict exp_avg, uint16_t *restrict exp_avg_sq, uint16_t *restrict low) {
    const struct choices chosen = choices_of(&u);
    for (int32_t place = 0; place < count; place++) {
        const int64_t i = first + place;
        struct element e = {weight[i], from_bf16(exp_avg[i]), from_bf16(exp_avg_sq[i]), 0.0f};
        e = updated(&u, chosen, e, load(grad, i, grad_format));
        store(weight, low, i, e.weight, low_format);
        exp_avg[i] = dithered_bf16(&u, e.exp_avg, place);
        exp_avg_sq[i] = dithered_bf16(&u, e.exp_avg_sq, place);
    }
}

INLINE void update_coded(const struct update u, int64_t first, int32_t count, enum format grad_format,
                         enum format low_format, float *restrict weight, const void *restrict grad,
                         uint8_t *restrict exp_avg, uint8_t *restrict exp_avg_sq, uint16_t *restrict low) {
    const struct choices chosen = choices_of(&u);
    const float average_scale = scale_of(exp_avg), square_scale = scale_of(exp_avg_sq);
    int32_t averages[BLOCK], roots[BLOCK], largest_average = 0, largest_root = 0;

    for (int32_t place = 0; place < count; place++) {
        const int64_t i = first + place;
        const uint32_t code = exp_avg[SCALE_BYTES + place], magnitude = code & 0x7f;
        const float average = float_of(choose(magnitude > 0, fp32_of(magnitude, AVERAGE_BITS), 0) | code >> 7 << 31);
        const float root = float_of(fp32_of(exp_avg_sq[SCALE_BYTES + place], ROOT_BITS));
        struct element e = {weight[i], average * average_scale, root * root * square_scale, 0.0f};
        e = updated(&u, chosen, e, load(grad, i, grad_format));
        store(weight, low, i, e.weight, low_format);
        averages[place] = rounded(&u, e.exp_avg, place, AVERAGE_BITS);
        roots[place] = rounded(&u, e.root, place, ROOT_BITS) & magnitude_mask(ROOT_BITS);
        largest_average = larger(largest_average, averages[place] & magnitude_mask(AVERAGE_BITS));
        largest_root = larger(largest_root, roots[place]);
    }

    const int32_t average_base = set_scale(exp_avg, largest_average, AVERAGE_BITS);
    const int32_t root_base = set_scale(exp_avg_sq, largest_root, ROOT_BITS);
    for (int32_t place = 0; place < count; place++) {
        const int32_t code = (averages[place] & magnitude_mask(AVERAGE_BITS)) - average_base;
        const int32_t sign = averages[place] >> (8 + AVERAGE_BITS) << 7;
        exp_avg[SCALE_BYTES + place] = (uint8_t)((code >= 1 << AVERAGE_BITS ? code : 0) | sign);
        exp_avg_sq[SCALE_BYTES + place] = (uint8_t)larger(roots[place] - root_base, 0);
    }
}

INLINE void sweep(const struct update u, int64_t begin, int64_t end, enum format grad_format, enum format low_format) {
    for (int64_t first = begin; first < end; first += BLOCK) {
        const int32_t count = end - first < BLOCK ? (int32_t)(end - first) : BLOCK;
        if (u.state_format == BF16)
            update_bf16(u, first, count, grad_format, low_format, u.weight, u.grad, u.exp_avg, u.exp_avg_sq, u.low);
        else
            update_coded(u, first, count, grad_format, low_format, u.weight, u.grad, block_at(u.exp_avg, first),
                         block_at(u.exp_avg_sq, first), u.low);
    }
}

void update_small_portable(const struct update *u, int64_t begin, int64_t end) { SWEEP(sweep, u, begin, end); }
