/* Casts between fp32 and the 16-bit formats that round as torch's do: to nearest, ties to even.
 *
 * They have no branches, so that a loop over them vectorises on any CPU, and they never rely on
 * fp32 subnormals, so that torch.set_flush_denormal does not change them.
 */
#ifndef ZCORE_CONVERT_H
#define ZCORE_CONVERT_H

#include <string.h>

#include "update.h"

#define FP32_MAGNITUDE 0x7fffffff
#define FP32_INFINITY 0x7f800000
/* What to add to an fp16 that was shifted into fp32's position, to give it fp32's exponent bias. */
#define REBIAS ((127 - 15) << 23)
#define FP16_MIN_NORMAL (REBIAS + (1 << 23))
#define FP16_OVERFLOW (REBIAS + (31 << 23))

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t choose(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

INLINE float from_bf16(uint16_t half) { return float_of((uint32_t)half << 16); }

INLINE uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    /* Rounding alone would turn some NaNs into infinity or zero. */
    return (uint16_t)(choose(value != value, 0x7fc00000, rounded) >> 16);
}

INLINE float from_fp16(uint16_t half) {
    int32_t normal = ((half & 0x7fff) << 13) + REBIAS;
    /* Read with an implicit leading one, a subnormal is too large by the smallest normal number. */
    uint32_t subnormal = bits_of(float_of(normal + (1 << 23)) - float_of(FP16_MIN_NORMAL));
    uint32_t magnitude = choose(normal < FP16_MIN_NORMAL, subnormal, normal);
    magnitude |= choose(normal >= FP16_OVERFLOW, FP32_INFINITY, 0);
    return float_of(magnitude | (uint32_t)(half & 0x8000) << 16);
}

INLINE uint16_t to_fp16(float value) {
    uint32_t bits = bits_of(value);
    int32_t magnitude = bits & FP32_MAGNITUDE;
    int32_t capped = magnitude < FP16_OVERFLOW ? magnitude : FP16_OVERFLOW;
    uint32_t normal = (uint32_t)(capped - REBIAS + 0xfff + ((capped >> 13) & 1)) >> 13;
    /* Above 0.5, fp32 numbers are as far apart as fp16's subnormals: the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t half = choose(magnitude < FP16_MIN_NORMAL, subnormal, normal);
    half |= choose(magnitude > FP32_INFINITY, 0x200, 0);
    return (uint16_t)(half | ((bits >> 16) & 0x8000));
}

#endif
