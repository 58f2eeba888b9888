/* y = x @ w.T on the vector units, for packed weights, which are unpacked in registers.
 *
 * A row of x is float32, or for INTEGERS int16 with a step for each piece. A `Piece` for each piece
 * follows, 4 * k bytes into the row.
 */
#define MOST_ROWS (LANES == 16 ? 8 : 4)
#define MOST_VECTORS 4
#define MOST_SUMS (2 * MOST_ROWS)
#define BUSY 8 /* So many sums keep the units busy while each waits for its last step. */
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef struct {
    float step, sum;
} Piece;

/* Columns j and j + 4 of a WORD become neighbours, as `integers_of` has them. */
static Piece round_piece(int16_t *restrict to, const float *restrict values, int64_t count) {
    uint32_t largest = bits_of(1e-30f); /* Compared as integers, so that a NaN wins. */
    for (int64_t i = 0; i < count; i++) largest = MAX(largest, bits_of(values[i]) & 0x7FFFFFFF);
    const float step = float_of(largest) / INT16_MAX;
    const float inverse = 1 / step;
    int16_t rounded[count];
    int32_t sum = 0;
    for (int64_t i = 0; i < count; i++) sum += rounded[i] = bits_of(values[i] * inverse + 0x1.8p23f);
    for (int64_t i = 0; i < count; i += WORD)
        EACH(j, WORD) to[i + j] = rounded[i + j / 2 + j % 2 * 4];
    return (Piece){step, sum};
}

static Piece copy_piece(float *to, const float *values, int64_t count) {
    floats sums = {0};
    for (int64_t i = 0; i < count; i += LANES)
        sums += AT(floats, to + i) = AT(floats, values + i);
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

/* A tile is `rows` of x times `vectors` of a strip's rows. Its sums are [rows][vectors]. */
typedef struct {
    int rows, vectors;
    Codes codes;
} Tile;

/* Over the columns `from` to `to`, for the strip's rows from `lane` on. */
INLINE void float_sums(floats *sums, const char *x, int64_t stride, const char *w, int lane,
                       int64_t from, int64_t to, const Tile t) {
    const int size = t.rows * t.vectors, chains = MAX(BUSY / size, 1);
    EACH(i, size * chains) sums[i] = (floats){0};
    for (int64_t at = from; at < to; at += WORD) {
        const char *word = w + at * column_bytes(t.codes);
        fetch_ahead(word, lane, t.vectors, t.codes);
        EACH(j, WORD) {
            floats column[2];
            column_of(column, word, lane, j, t.codes);
            EACH(i, t.rows) EACH(v, t.vectors) sums[j % chains * size + i * t.vectors + v] +=
                ((const float *)(x + i * stride))[at + j] * column[v];
        }
    }
    EACH(i, size * (chains - 1)) sums[i % size] += sums[size + i];
}

INLINE void integer_sums(floats *sums, const char *x, int64_t stride, const char *w, int lane,
                         int64_t from, int64_t to, const Tile t) {
    const int size = t.rows * t.vectors, chains = LANES == 16 ? MAX(BUSY / size, 1) : 1;
    ints exact[MOST_SUMS];
    EACH(i, size * chains) exact[i] = (ints){0};
    for (int64_t at = from; at < to; at += WORD) {
        const char *word = w + at * column_bytes(t.codes);
        fetch_ahead(word, lane, t.vectors, t.codes);
        EACH(j, WORD / 2) {
            pairs columns[MOST_VECTORS];
            EACH(v, t.vectors) columns[v] = integers_of(word, lane + v * LANES, j, t.codes);
            EACH(i, t.rows) EACH(v, t.vectors) {
                uint32_t two;
                memcpy(&two, x + i * stride + 2 * at + 4 * j, sizeof two);
                ints *sum = &exact[j % chains * size + i * t.vectors + v];
                *sum = add_products(*sum, columns[v], (pairs)((words){0} + two));
            }
        }
    }
    EACH(i, size * (chains - 1)) exact[i % size] += exact[size + i];
    EACH(i, size) sums[i] = to_floats((words)exact[i]);
}

/* One strip times `rows` of x. The last three are constants, so the sums stay in registers. */
INLINE void strip_tile(const Packing *p, int64_t strip, const char *x, const char *w, float *y,
                       const int rows, const Codes codes, const Format format) {
    const Tile t = {rows, LANES < 16 && rows <= 2 && format == INTEGERS ? MOST_VECTORS : 2, codes};
    const int64_t n = padded(p->rows), k = padded(p->columns), stride = p->stride;
    const Piece *piece = (const Piece *)(x + 4 * k);
    volatile floats totals[MOST_ROWS][BLOCK_N / LANES]; /* They leave the registers to the sums. */
    EACH(i, rows) EACH(v, BLOCK_N / LANES) totals[i][v] = (floats){0};
    int64_t block = strip * p->groups, group_end = p->group;
    for (int64_t at = 0; at < p->columns; at += p->piece, piece++) {
        if (at == group_end) block++, group_end += p->group;
        if (codes != FP8) fetch_scales(p, block, codes);
        for (int lane = 0; lane < BLOCK_N; lane += t.vectors * LANES) {
            const int64_t to = MIN(at + p->piece, k);
            floats sums[MOST_SUMS];
            if (format == INTEGERS) integer_sums(sums, x, stride, w, lane, at, to, t);
            else float_sums(sums, x, stride, w, lane, at, to, t);
            EACH(v, t.vectors) {
                const floats scales = scales_of(p, block, lane + v * LANES, codes);
                const floats zeros = zeros_of(p, block, lane + v * LANES, codes);
                EACH(i, rows) {
                    const Piece *its = (const Piece *)((const char *)piece + i * stride);
                    floats sum = sums[i * t.vectors + v];
                    if (codes != FP8) sum -= zeros * its->sum;
                    if (format == INTEGERS) sum *= its->step;
                    totals[i][lane / LANES + v] += sum * scales;
                }
            }
        }
    }
    EACH(v, BLOCK_N / LANES) {
        const floats factors = factors_of(p, strip, v * LANES);
        EACH(i, rows) AT(floats, y + i * n + v * LANES) = totals[i][v] * factors;
    }
}

INLINE void strips(const Block b, const Codes codes, const Format format) {
    const Packing own = *b.packing, *p = &own; /* A vector that is stored might alias the other. */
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
