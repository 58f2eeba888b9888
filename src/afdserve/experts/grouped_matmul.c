/* y = x @ w[group].T in float32, for rows sorted by group and few rows in each.
 *
 * Decoding reads every weight once for a handful of rows, so memory sets the pace. Weights may
 * therefore be bfloat16, widened in registers, which halves the bytes and changes no value.
 */
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#define TILE_M 4
#elif defined(__AVX2__)
#define LANES 8
#define TILE_M 2
#else
#define LANES 4
#define TILE_M 4
#endif
#define TILE_N 4
#define BLOCK_N 32
#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX2__)
#include <immintrin.h>
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE floats load(const char *at, const int bf16) {
    if (!bf16) return *(const floats *)at;
#if defined(__AVX512F__)
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)at)) << 16);
#elif defined(__AVX2__)
    return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)at)) << 16);
#else
    return (floats)(__builtin_convertvector(*(const halves *)at, words) << 16);
#endif
}

INLINE float total(floats v) {
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps((__m512)v);
#else
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
#endif
}

/* `rows` and `bf16` are constants at every call, so the sums stay in registers. */
INLINE void tile(const float *x, const char *w, float *y, int64_t n, int64_t k, const int rows,
                 const int bf16) {
    const int64_t size = bf16 ? 2 : 4, stride = k * size;
    floats sums[TILE_M][TILE_N] = {0};
    for (int64_t at = 0; at < k; at += LANES) {
        floats weights[TILE_N];
#pragma GCC unroll 4
        for (int j = 0; j < TILE_N; j++) {
            __builtin_prefetch(w + (j + TILE_N) * stride + at * size, 0, 2);
            weights[j] = load(w + j * stride + at * size, bf16);
        }
#pragma GCC unroll 4
        for (int i = 0; i < rows; i++) {
            floats input = *(const floats *)(x + i * k + at);
#pragma GCC unroll 4
            for (int j = 0; j < TILE_N; j++) sums[i][j] += input * weights[j];
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int j = 0; j < TILE_N; j++) y[i * n + j] = total(sums[i][j]);
}

INLINE void block(const float *x, const char *w, float *y, int64_t m, int64_t n, int64_t k,
                  int64_t columns, const int bf16) {
    for (int64_t j = 0; j < columns; j += TILE_N) {
        const char *from = w + j * k * (bf16 ? 2 : 4);
        int64_t i = 0;
        for (; i + TILE_M <= m; i += TILE_M) tile(x + i * k, from, y + i * n + j, n, k, TILE_M, bf16);
#if TILE_M > 2
        if (m - i == 3) tile(x + i * k, from, y + i * n + j, n, k, 3, bf16);
        if (m - i == 2) tile(x + i * k, from, y + i * n + j, n, k, 2, bf16);
#endif
        if (m - i == 1) tile(x + i * k, from, y + i * n + j, n, k, 1, bf16);
    }
}

/* x is [rows, k], w [experts, n, k] and y [rows, n]; n is a multiple of 4 and k of 16.
 * Group g is rows starts[g] to starts[g + 1], and uses w[experts[g]]. */
void grouped_matmul(const float *x, const char *w, float *y, const int64_t *experts,
                    const int64_t *starts, int64_t groups, int64_t n, int64_t k, int64_t bf16,
                    int64_t threads) {
    const int64_t blocks = (n + BLOCK_N - 1) / BLOCK_N;
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
    for (int64_t task = 0; task < groups * blocks; task++) {
        const int64_t g = task / blocks, j = task % blocks * BLOCK_N;
        const int64_t m = starts[g + 1] - starts[g], columns = n - j < BLOCK_N ? n - j : BLOCK_N;
        const float *from = x + starts[g] * k;
        float *to = y + starts[g] * n + j;
        const int64_t at = (experts[g] * n + j) * k;
        if (bf16)
            block(from, w + 2 * at, to, m, n, k, columns, 1);
        else
            block(from, w + 4 * at, to, m, n, k, columns, 0);
    }
}
