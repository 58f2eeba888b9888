/* y = x @ w[group].T with float32 sums, for rows sorted by group, shared among a team of threads. */
#include <omp.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define BLOCK_N 32
#define PANEL 16

/* How x and w are stored, which decides the instructions. The same as `Format` in matmul.py. */
typedef enum {
    FLOATS,  /* both float32 */
    WIDENED, /* float32 x, bfloat16 w */
    PAIRS,   /* both bfloat16, for AVX-512 bf16 */
    PANELS,  /* both bfloat16, for AMX; each PANEL rows of x are stored as [k / 2, PANEL, 2] */
    INTEGERS, /* int16 x, w of 4 bits */
} Format;

INLINE int64_t input_size(Format format) { return format >= PAIRS ? 2 : 4; }
INLINE int64_t weight_size(Format format) { return format == FLOATS ? 4 : 2; }

/* Rows `start` to `stop` of x and y, and the `columns` columns that w and y point at. Packed
 * weights start with the strip `strip`, counted over all experts. */
typedef struct {
    const char *x, *w;
    float *y;
    int64_t n, k, start, stop, columns;
    const struct Packing *packing;
    int64_t strip;
} Block;

#include "team.c"
#include "lanes.c"
#include "vectors.c"
#include "packing.c"
#include "packed_vectors.c"
#if defined(__AMX_BF16__)
#include "amx.c"
#include "packed_amx.c"
#endif

/* x is [rows, k], w [experts, n, k] and y [rows, n]. Group g is rows starts[g] to starts[g + 1],
 * and uses w[experts[g]]. n is a multiple of 4 and k of 16, or with bfloat16 x or a `packing` both
 * of 32. `format` is for a group of few rows, and `many` for a larger one. They differ only
 * with a `packing`. */
typedef struct {
    const char *x, *w;
    float *y;
    const int64_t *experts, *starts;
    int64_t groups, n, k;
    Format format, many;
    const Packing *packing;
    Claims claims;
} Product;

/* Unpacking for the tiles takes as many instructions as the vector units need for so many rows. */
INLINE Format format_of(const Product *p, int64_t rows) {
    return rows > (p->format == INTEGERS ? 8 : 4) ? p->many : p->format;
}

static void multiply_block(const Block block, Format format) {
    if (block.packing) fetch_start(block.w);
#if defined(__AMX_BF16__)
    if (block.packing && format == PANELS) return packed_amx_block(block);
#endif
    if (block.packing) return packed_vector_block(block, format);
    if (format == FLOATS) vector_block(block, FLOATS);
    if (format == WIDENED) vector_block(block, WIDENED);
#if defined(__AVX512BF16__)
    if (format == PAIRS) vector_block(block, PAIRS);
#endif
#if defined(__AMX_BF16__)
    if (format == PANELS) amx_block(block);
#endif
}

/* Every thread of the team calls this. */
static void multiply(Product *p) {
    const int64_t blocks = (p->n + BLOCK_N - 1) / BLOCK_N;
    const int64_t row_bytes = p->packing ? p->k * column_bytes(p->packing->codes) / BLOCK_N
                                         : p->k * weight_size(p->format);
    Run run = {.home = own_node()};
    while (next_run(&p->claims, &run, p->groups, blocks, omp_get_num_threads())) {
        const int64_t g = run.group, j = run.first * BLOCK_N, row = p->experts[g] * p->n + j;
        const Block block = {p->x, p->w + row * row_bytes, p->y + j, p->n, p->k,
                             p->starts[g], p->starts[g + 1], MIN(run.count * BLOCK_N, p->n - j),
                             p->packing, row / BLOCK_N};
        multiply_block(block, format_of(p, block.stop - block.start));
    }
#pragma omp barrier
}

void grouped_matmul(const char *x, const char *w, float *y, const int64_t *experts,
                    const int64_t *starts, int64_t groups, int64_t n, int64_t k, int64_t format,
                    int64_t threads) {
    Product product = {x, w, y, experts, starts, groups, n, k, format, format};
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
    return format <= WIDENED || (format == INTEGERS && LANES > 4);
}
