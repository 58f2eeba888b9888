/* y = x @ w.T on the vector units, for packed weights, which are unpacked in registers.
 *
 * A row of x is float32, or for INTEGERS int16 with a step for each piece. A `Piece` for each piece
 * follows, 4 * k bytes into the row.
 */
#define MOST_ROWS (LANES == 16 ? 8 : 4)
#define UNROLLED _Pragma("GCC unroll 8")

typedef struct {
    float step, sum;
} Piece;

/* Columns j and j + 4 of a WORD become neighbours, as `integers_of` has them. */
static Piece round_piece(int16_t *restrict to, const float *restrict values, int64_t count) {
    uint32_t largest = bits_of(1e-30f); /* Compared as integers, so that a NaN wins. */
    for (int64_t i = 0; i < count; i++) largest = MAX(largest, bits_of(values[i]) & 0x7FFFFFFF);
    const float step = (union { uint32_t bits; float value; }){largest}.value / INT16_MAX;
    const float inverse = 1 / step;
    int16_t rounded[count];
    int32_t sum = 0;
    for (int64_t i = 0; i < count; i++) sum += rounded[i] = bits_of(values[i] * inverse + 0x1.8p23f);
    for (int64_t i = 0; i < count; i += WORD)
        UNROLLED for (int j = 0; j < WORD; j++) to[i + j] = rounded[i + j / 2 + j % 2 * 4];
    return (Piece){step, sum};
}

static Piece copy_piece(float *to, const float *values, int64_t count) {
    floats sums = {0};
    for (int64_t i = 0; i < count; i += LANES)
        sums += *(floats *)(to + i) = *(const floats *)(values + i);
    return (Piece){1, total(sums)};
}

static void store_pieces(char *row, const float *values, int64_t k, int64_t piece, Format format) {
    Piece *pieces = (Piece *)(row + 4 * k);
    for (int64_t at = 0; at < k; at += piece) {
        const int64_t count = MIN(piece, k - at);
        *pieces++ = format == INTEGERS ? round_piece((int16_t *)row + at, values + at, count)
                                       : copy_piece((float *)row + at, values + at, count);
    }
}

/* Each gives `rows` of x times 2 * LANES rows of a strip, over the columns `from` to `to`. */
INLINE void float_sums(floats sums[][2], const char *x, int64_t stride, const char *w, int lane,
                       int64_t from, int64_t to, const int rows, const Codes codes) {
    const int chains = MAX(4 / rows, 1); /* Enough sums that none waits for its last step. */
    UNROLLED for (int i = 0; i < rows * chains; i++) sums[i][0] = sums[i][1] = (floats){0};
    for (int64_t at = from; at < to; at += WORD) {
        const char *word = w + at * column_bytes(codes);
        fetch_ahead(word, lane, codes);
        UNROLLED for (int j = 0; j < WORD; j++) {
            const floats low = column_of(word, lane, 0, j, codes);
            const floats high = column_of(word, lane, 1, j, codes);
            UNROLLED for (int i = 0; i < rows; i++) {
                const float input = ((const float *)(x + i * stride))[at + j];
                sums[j % chains * rows + i][0] += input * low;
                sums[j % chains * rows + i][1] += input * high;
            }
        }
    }
    UNROLLED for (int i = rows; i < rows * chains; i++)
        sums[i % rows][0] += sums[i][0], sums[i % rows][1] += sums[i][1];
}

INLINE void integer_sums(floats sums[][2], const char *x, int64_t stride, const char *w, int lane,
                         int64_t from, int64_t to, const int rows, const Codes codes) {
    const int chains = LANES == 16 ? MAX(4 / rows, 1) : 1;
    words exact[MOST_ROWS][2];
    UNROLLED for (int i = 0; i < rows * chains; i++) exact[i][0] = exact[i][1] = (words){0};
    for (int64_t at = from; at < to; at += WORD) {
        const char *word = w + at * column_bytes(codes);
        fetch_ahead(word, lane, codes);
        UNROLLED for (int j = 0; j < WORD / 2; j++) {
            const pairs low = integers_of(word, lane, j, codes);
            const pairs high = integers_of(word, lane + LANES, j, codes);
            UNROLLED for (int i = 0; i < rows; i++) {
                uint32_t two;
                memcpy(&two, x + i * stride + 2 * at + 4 * j, sizeof two);
                words *sum = exact[j % chains * rows + i];
                sum[0] = add_products(sum[0], low, (pairs)((words){0} + two));
                sum[1] = add_products(sum[1], high, (pairs)((words){0} + two));
            }
        }
    }
    UNROLLED for (int i = rows; i < rows * chains; i++)
        exact[i % rows][0] += exact[i][0], exact[i % rows][1] += exact[i][1];
    UNROLLED for (int i = 0; i < rows; i++)
        sums[i][0] = to_floats(exact[i][0]), sums[i][1] = to_floats(exact[i][1]);
}

/* One strip times `rows` of x. The last three are constants, so the sums stay in registers. */
INLINE void strip_tile(const Packing *p, int64_t strip, const char *x, const char *w, float *y,
                       const int rows, const Codes codes, const Format format) {
    const int64_t n = padded(p->rows), k = padded(p->columns), stride = p->stride;
    const Piece *piece = (const Piece *)(x + 4 * k);
    floats totals[MOST_ROWS][BLOCK_N / LANES];
    memset(totals, 0, rows * sizeof totals[0]);
    int64_t block = strip * p->groups, group_end = p->group;
    for (int64_t at = 0; at < p->columns; at += p->piece, piece++) {
        if (at == group_end) block++, group_end += p->group;
        for (int lane = 0; lane < BLOCK_N; lane += 2 * LANES) {
            const int64_t to = MIN(at + p->piece, k);
            floats sums[MOST_ROWS][2];
            if (format == INTEGERS) integer_sums(sums, x, stride, w, lane, at, to, rows, codes);
            else float_sums(sums, x, stride, w, lane, at, to, rows, codes);
            UNROLLED for (int v = 0; v < 2; v++) {
                const floats scales = scales_of(p, block, lane + v * LANES, codes);
                const floats zeros = zeros_of(p, block, lane + v * LANES, codes);
                UNROLLED for (int i = 0; i < rows; i++) {
                    const Piece *its = (const Piece *)((const char *)piece + i * stride);
                    floats sum = sums[i][v];
                    if (codes != FP8) sum -= zeros * its->sum;
                    if (format == INTEGERS) sum *= its->step;
                    totals[i][lane / LANES + v] += sum * scales;
                }
            }
        }
    }
    for (int i = 0; i < rows; i++)
        for (int lane = 0; lane < BLOCK_N; lane += LANES)
            *(floats *)(y + i * n + lane) = totals[i][lane / LANES] * factors_of(p, strip, lane);
}

INLINE void strips(const Block b, const Codes codes, const Format format) {
    const Packing *p = b.packing;
    for (int64_t j = 0; j < b.columns; j += BLOCK_N) {
        const int64_t strip = b.strip + j / BLOCK_N;
        const char *w = b.w + j / BLOCK_N * b.k * column_bytes(codes);
        for (int64_t row = b.start, left; (left = b.stop - row);) {
            const char *x = b.x + row * p->stride;
            float *y = b.y + row * b.n + j;
#define TILE(rows) strip_tile(p, strip, x, w, y, rows, codes, format), row += rows
            if (left >= MOST_ROWS) TILE(MOST_ROWS);
            else if (MOST_ROWS > 4 && left >= 4) TILE(4);
            else if (left >= 2) TILE(2);
            else TILE(1);
        }
    }
}

/* Apart, they compile faster and keep more in registers than as one function. */
#define STRIPS(name, codes, format) \
    static __attribute__((noinline)) void name(const Block b) { strips(b, codes, format); }
STRIPS(fp8_floats, FP8, FLOATS)
STRIPS(int4_floats, INT4, FLOATS)
STRIPS(fp4_floats, FP4, FLOATS)
STRIPS(int4_integers, INT4, INTEGERS)
STRIPS(fp4_integers, FP4, INTEGERS)

static void packed_vector_block(const Block b, Format format) {
    if (b.packing->codes == FP8) fp8_floats(b);
    if (b.packing->codes == INT4) (format == INTEGERS ? int4_integers : int4_floats)(b);
    if (b.packing->codes == FP4) (format == INTEGERS ? fp4_integers : fp4_floats)(b);
}
