/* y = x @ w[group].T with float32 sums, for rows sorted by group, shared among a team of threads. */
#include <omp.h>
#include <stdint.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define BLOCK_N 32
#define PANEL 16

/* How x and w are stored, which decides the instructions. The same as `Format` in cpu_matmul.py. */
typedef enum {
    FLOATS,  /* both float32 */
    WIDENED, /* float32 x, bfloat16 w */
    PAIRS,   /* both bfloat16, for AVX-512 bf16 */
    PANELS,  /* both bfloat16, for AMX; each PANEL rows of x are stored as [k / 2, PANEL, 2] */
} Format;

INLINE int64_t input_size(Format format) { return format >= PAIRS ? 2 : 4; }
INLINE int64_t weight_size(Format format) { return format == FLOATS ? 4 : 2; }

/* Rows `start` to `stop` of x and y, and the `columns` columns that w and y point at. */
typedef struct {
    const char *x, *w;
    float *y;
    int64_t n, k, start, stop, columns;
} Block;

#include "team.c"
#include "vectors.c"
#if defined(__AMX_BF16__)
#include "amx.c"
#endif

/* x is [rows, k], w [experts, n, k] and y [rows, n]. Group g is rows starts[g] to starts[g + 1],
 * and uses w[experts[g]]. n is a multiple of 4 and k of 16, or with bfloat16 x both of 32. */
typedef struct {
    const char *x, *w;
    float *y;
    const int64_t *experts, *starts;
    int64_t groups, n, k;
    Format format;
    _Alignas(64) int64_t claimed; /* blocks of BLOCK_N columns; starts at 0 */
} Product;

static void multiply_block(const Block block, Format format) {
    if (format == FLOATS) vector_block(block, FLOATS);
    if (format == WIDENED) vector_block(block, WIDENED);
#if defined(__AVX512BF16__)
    if (format == PAIRS) vector_block(block, PAIRS);
#endif
#if defined(__AMX_BF16__)
    if (format == PANELS) amx_block(block);
#endif
}

/* Every thread of the team calls this. Each claims long runs of blocks at first, which memory
 * serves best, and short ones at the end, so that all finish together. */
static void multiply(Product *p) {
    const int64_t blocks = (p->n + BLOCK_N - 1) / BLOCK_N, all = p->groups * blocks;
    for (;;) {
        const int64_t left = all - __atomic_load_n(&p->claimed, __ATOMIC_RELAXED);
        const int64_t run = MAX(left / (2 * omp_get_num_threads()), 1);
        int64_t at = __atomic_fetch_add(&p->claimed, run, __ATOMIC_RELAXED);
        if (at >= all) break;
        for (const int64_t end = MIN(at + run, all); at < end;) {
            const int64_t g = at / blocks, j = at % blocks * BLOCK_N;
            const int64_t count = MIN(end, (g + 1) * blocks) - at;
            const char *w = p->w + (p->experts[g] * p->n + j) * p->k * weight_size(p->format);
            const Block block = {p->x, w, p->y + j, p->n, p->k, p->starts[g], p->starts[g + 1],
                                 MIN(count * BLOCK_N, p->n - j)};
            multiply_block(block, p->format);
            at += count;
        }
    }
#pragma omp barrier
}

void grouped_matmul(const char *x, const char *w, float *y, const int64_t *experts,
                    const int64_t *starts, int64_t groups, int64_t n, int64_t k, int64_t format,
                    int64_t threads) {
    Product product = {x, w, y, experts, starts, groups, n, k, format};
    Cores cores = {0};
#pragma omp parallel num_threads(threads)
    {
        take_a_core(&cores);
        multiply(&product);
    }
}

int can_multiply(int64_t format) {
#if defined(__AVX512BF16__)
    if (format == PAIRS) return 1;
#endif
#if defined(__AMX_BF16__)
    if (format == PANELS) return amx_allowed();
#endif
    return format <= WIDENED;
}
