/* The update for x86-64 CPUs with AVX2: portable.c's arithmetic, with hardware casts and prefetching.
 *
 * This keeps up with memory, so wider vectors would gain nothing.
 */
#include "update.h"

#ifdef HAS_AVX2
#include <cpuid.h>

#include "lanes.h"

AVX2 INLINE __m256 update_in_place(const struct update *u, int64_t i, enum format grad_format) {
    float *exp_avg = (float *)u->exp_avg + i, *exp_avg_sq = (float *)u->exp_avg_sq + i;
    struct lanes updated = update_lanes(u, i, _mm256_loadu_ps(exp_avg), _mm256_loadu_ps(exp_avg_sq), grad_format);
    _mm256_storeu_ps(exp_avg, updated.exp_avg);
    _mm256_storeu_ps(exp_avg_sq, updated.exp_avg_sq);
    return updated.weight;
}

AVX2 INLINE void sweep(const struct update u, int64_t begin, int64_t end, enum format grad_format,
                       enum format low_format) {
    for (int64_t i = begin; i < end; i += LINE) {
        prefetch(u.weight, i, 4);
        prefetch(u.exp_avg, i, 4);
        prefetch(u.exp_avg_sq, i, 4);
        prefetch(u.grad, i, grad_format == FP32 ? 4 : 2);
        __m256 first = update_in_place(&u, i, grad_format);
        __m256 second = update_in_place(&u, i + LANES, grad_format);
        /* The copy is only written. An ordinary store would read it from memory first; a streaming one does not. */
        if (low_format != FP32) _mm256_stream_si256((__m256i *)(u.low + i), narrowed(first, second, low_format));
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
