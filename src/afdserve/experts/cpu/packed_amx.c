/* y = x @ w.T on AMX tiles, for packed weights and rows of x in bfloat16.
 *
 * Tiles load only from memory, so a strip is unpacked to bfloat16 in the core's own cache. Its
 * pairs of columns, with rows side by side, are then the tiles' second operand as they are.
 */
#define UNPACKED 128 /* columns at a time, which are multiplied while the first cache has them */

/* Columns `from` to `to` of a strip. Each pair of them is BLOCK_N words of `out`. */
INLINE void unpack(uint32_t *out, const Packing *p, int64_t strip, const char *w, int64_t from,
                   int64_t to, const Codes codes) {
    for (int64_t at = from, end; at < to; at = end) {
        const int64_t group = MIN(at / p->group, p->groups - 1), block = strip * p->groups + group;
        end = group == p->groups - 1 ? to : MIN(to, (group + 1) * p->group);
        for (int lane = 0; lane < BLOCK_N; lane += 2 * LANES) {
            floats scales[2], zeros[2];
            EACH(v, 2) {
                const int own = lane + v * LANES;
                scales[v] = scales_of(p, block, own, codes) * factors_of(p, strip, own);
                zeros[v] = zeros_of(p, block, own, codes) * scales[v];
            }
            for (int64_t column = at; column < end; column += WORD) {
                const char *word = w + column * column_bytes(codes);
                uint32_t *first = out + (column - from) / 2 * BLOCK_N + lane;
                fetch_ahead(word, lane, 2, codes);
                EACH(j, WORD / 2) {
                    floats even[2], odd[2];
                    column_of(even, word, lane, 2 * j, codes);
                    column_of(odd, word, lane, 2 * j + 1, codes);
                    EACH(v, 2) AT(pairs, first + j * BLOCK_N + v * LANES) = narrow_pairs(
                        even[v] * scales[v] - zeros[v], odd[v] * scales[v] - zeros[v]);
                }
            }
        }
    }
}

/* Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Up to PANEL - 1 rows past the
 * block's last are read, and their sums dropped. */
static void packed_amx_block(const Block b) {
    const Packing *p = b.packing;
    const int kept = b.stop - b.start > 2 * PANEL; /* whether a later pass reads the strip again */
    uint32_t unpacked[(kept ? b.k : UNPACKED) / 2 * BLOCK_N] __attribute__((aligned(64)));
    float sums[2 * PANEL][BLOCK_N] __attribute__((aligned(64)));
    _tile_loadconfig(&TILE_SHAPES);
    for (int64_t j = 0; j < b.columns; j += BLOCK_N) {
        const int64_t strip = b.strip + j / BLOCK_N;
        const char *w = b.w + j / BLOCK_N * b.k * column_bytes(p->codes);
        for (int64_t first = b.start; first < b.stop; first += 2 * PANEL) {
            const char *x = b.x + first * p->stride;
            const int64_t rows = MIN(2 * PANEL, b.stop - first);
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
            for (int64_t from = 0; from < b.k; from += UNPACKED) {
                const int64_t to = MIN(from + UNPACKED, b.k);
                uint32_t *weights = unpacked + kept * from / 2 * BLOCK_N;
                if (first == b.start) {
                    /* GCC's tile loads do not tell it that they read memory. */
                    __asm__ volatile("" : : "r"(weights) : "memory");
                    if (p->codes == FP8) unpack(weights, p, strip, w, from, to, FP8);
                    if (p->codes == INT4) unpack(weights, p, strip, w, from, to, INT4);
                    if (p->codes == FP4) unpack(weights, p, strip, w, from, to, FP4);
                    __asm__ volatile("" : : "r"(weights) : "memory");
                }
                for (int64_t at = from; at < to; at += 32, weights += 16 * BLOCK_N) {
                    _tile_loadd(4, x + 2 * at, p->stride);
                    _tile_loadd(6, weights, 4 * BLOCK_N);
                    _tile_dpbf16ps(0, 4, 6);
                    _tile_loadd(7, weights + 16, 4 * BLOCK_N);
                    _tile_dpbf16ps(1, 4, 7);
                    if (rows > PANEL) {
                        _tile_loadd(5, x + PANEL * p->stride + 2 * at, p->stride);
                        _tile_dpbf16ps(2, 5, 6);
                        _tile_dpbf16ps(3, 5, 7);
                    }
                }
            }
            _tile_stored(0, &sums[0][0], sizeof sums[0]);
            _tile_stored(1, &sums[0][16], sizeof sums[0]);
            if (rows > PANEL) {
                _tile_stored(2, &sums[PANEL][0], sizeof sums[0]);
                _tile_stored(3, &sums[PANEL][16], sizeof sums[0]);
            }
            for (int64_t i = 0; i < rows; i++)
                memcpy(b.y + (first + i) * b.n + j, sums[i], sizeof sums[0]);
        }
    }
    _tile_release();
}
