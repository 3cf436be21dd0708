/* The forms of moments that are kept in bf16 or in 8 bits. _small_state.py describes them. */
#ifndef ZCORE_SMALL_H
#define ZCORE_SMALL_H

#include "convert.h"

#define SCALE_BYTES 4
/* The bits of an fp32's fraction, and those that each form keeps. */
#define FRACTION_BITS 23
#define AVERAGE_BITS 3
#define ROOT_BITS 4
#define BF16_BITS 7
#define TOP_OCTAVE 15
/* Exponents with fp32's bias. */
#define BIAS 127
#define LEAST_EXPONENT (BIAS - 48)
#define NOT_FINITE 255
/* What to add to a code that was shifted into fp32's position, so that its top octave starts at 1. */
#define CODE_TO_FP32 ((BIAS - TOP_OCTAVE) << FRACTION_BITS)

/* What is added before all but `bits` of a fraction are dropped. Over the steps, an element's are spread evenly. */
INLINE uint32_t dither(const struct update *u, int32_t place, int bits) {
    return ((uint32_t)place * 0xc13fa9a9u + u->dither * 0x9e3779b9u) >> (32 - FRACTION_BITS + bits);
}

/* The bits of a rounded value that are not its sign. */
INLINE int32_t magnitude_mask(int bits) { return (1 << (8 + bits)) - 1; }

INLINE uint8_t *block_at(void *moment, int64_t first) {
    return (uint8_t *)moment + first + first / BLOCK * SCALE_BYTES;
}

INLINE float scale_of(const uint8_t *block) {
    float scale;
    memcpy(&scale, block, SCALE_BYTES);
    return scale;
}

/* Stores a block's scale, given its largest rounded magnitude. Returns what to take from those to make them codes. */
INLINE int32_t set_scale(uint8_t *block, int32_t largest, int bits) {
    const int32_t exponent = largest >> bits > LEAST_EXPONENT ? largest >> bits : LEAST_EXPONENT;
    float scale = float_of((uint32_t)exponent << FRACTION_BITS);
    if (bits == ROOT_BITS) scale *= scale;
    if (largest == 0) scale = 0.0f;
    if (exponent == NOT_FINITE) scale = __builtin_nanf("");
    memcpy(block, &scale, SCALE_BYTES);
    return (exponent - TOP_OCTAVE) << bits;
}

#endif
