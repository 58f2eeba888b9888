/* y = x @ w.T on the vector units, for few rows of x.
 *
 * Decoding reads every weight once for a handful of rows, so memory sets the pace. Weights may
 * therefore be bfloat16, widened in registers, which halves the bytes and changes no value.
 */
#define TILE_M (LANES == 8 ? 2 : 4)
#define TILE_N 4
#define AHEAD 2048 /* bytes; the hardware's own prefetching stops at every page */

INLINE floats load(const char *at, const Format format) {
    return format == WIDENED ? from_bfloat16(AT(halves, at)) : AT(floats, at);
}

INLINE floats multiply_add(floats sum, floats x, floats w, const Format format) {
#if defined(__AVX512BF16__)
    if (format == PAIRS) return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)x, (__m512bh)w);
#endif
    return sum + x * w;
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

/* TILE_N columns that are `gap` apart. `rows` and `format` are constants at every call, so the
 * sums stay in registers. */
INLINE void tile(const char *x, const char *w, float *y, int64_t n, int64_t k, int64_t gap,
                 const int rows, const Format format) {
    const int64_t x_size = input_size(format), w_size = weight_size(format);
    floats sums[TILE_M][TILE_N] = {0};
    for (int64_t at = 0; at < k; at += 4 * LANES / x_size) {
        floats weights[TILE_N];
#pragma GCC unroll 4
        for (int j = 0; j < TILE_N; j++) {
            const char *from = w + (j * gap * k + at) * w_size;
            __builtin_prefetch(from + AHEAD, 0, 2);
            weights[j] = load(from, format);
        }
#pragma GCC unroll 4
        for (int i = 0; i < rows; i++) {
            const floats input = AT(floats, x + (i * k + at) * x_size);
#pragma GCC unroll 4
            for (int j = 0; j < TILE_N; j++)
                sums[i][j] = multiply_add(sums[i][j], input, weights[j], format);
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (int j = 0; j < TILE_N; j++) y[i * n + j * gap] = total(sums[i][j]);
}

/* The columns are cut into TILE_N runs, so that memory is read in that many unbroken streams. */
INLINE void vector_block(const Block b, const Format format) {
    const int64_t n = b.n, k = b.k, gap = b.columns / TILE_N;
    for (int64_t j = 0; j < gap; j++) {
        const char *w = b.w + j * k * weight_size(format);
        for (int64_t row = b.start; row < b.stop; row += TILE_M) {
            const char *x = b.x + row * k * input_size(format);
            float *y = b.y + row * n + j;
            if (b.stop - row >= TILE_M) tile(x, w, y, n, k, gap, TILE_M, format);
#if TILE_M > 2
            if (b.stop - row == 3) tile(x, w, y, n, k, gap, 3, format);
            if (b.stop - row == 2) tile(x, w, y, n, k, gap, 2, format);
#endif
            if (b.stop - row == 1) tile(x, w, y, n, k, gap, 1, format);
        }
    }
}
