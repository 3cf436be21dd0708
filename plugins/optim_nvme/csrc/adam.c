/* One Adam step in one pass over memory.
 *
 * The library links neither Python, torch nor OpenMP. The caller hands it the entry point of the
 * OpenMP runtime that torch already uses, so a process never has two thread pools.
 */
#include "update.h"

#define EXPORT __attribute__((visibility("default")))

/* GOMP_parallel, which the GNU, LLVM and Intel runtimes all export. */
typedef void (*parallel_fn)(void (*work)(void *), void *data, unsigned threads, unsigned flags);

/* Dispatch is by hand because target_clones needs ifunc, which musl and macOS lack. */
static void (*update_fp32)(const struct update *u, int64_t begin, int64_t end) = update_portable;
static void (*update_small)(const struct update *u, int64_t begin, int64_t end) = update_small_portable;

#ifdef HAS_AVX2
__attribute__((constructor)) static void choose_implementation(void) {
    if (cpu_has_avx2()) {
        update_fp32 = update_avx2;
        update_small = update_small_avx2;
    }
}
#endif

static void update_range(const struct update *u, int64_t begin, int64_t end) {
    (u->state_format == FP32 ? update_fp32 : update_small)(u, begin, end);
}

struct queue {
    const struct update *update;
    int64_t piece;
    int64_t next;
};

/* Threads take pieces as they come free, so the step is whole however many the runtime grants. */
static void drain(void *data) {
    struct queue *queue = data;
    const int64_t size = queue->update->size, piece = queue->piece;
    int64_t begin;
    while ((begin = __atomic_fetch_add(&queue->next, piece, __ATOMIC_RELAXED)) < size)
        update_range(queue->update, begin, size - begin < piece ? size : begin + piece);
}

EXPORT int zcore_adam_abi(void) { return ABI_VERSION; }

EXPORT void zcore_adam(const struct update *u, parallel_fn parallel, int threads) {
    if (threads < 2) {
        update_range(u, 0, u->size);
        return;
    }
    /* Several pieces a thread even out a busy core; whole pages keep threads off each other's cache lines. */
    const int64_t pieces = 4 * (int64_t)threads, page = 8 * BLOCK;
    struct queue queue = {u, (u->size / pieces / page + 1) * page, 0};
    parallel(drain, &queue, (unsigned)threads, 0);
}
