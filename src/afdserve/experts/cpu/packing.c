/* Reads the layout of packing.py. A strip is BLOCK_N rows of w, and a vector's lanes are rows.
 *
 * Four bits become a small unsigned integer, whose zero is taken off once for many columns.
 */
#define WORD 8       /* columns that are read together */
#define FP4_ZERO 12  /* An E2M1 number v is the integer 2 * v + FP4_ZERO. */
#define FP4_INTEGERS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
#define INT4_ZERO 8
#define FP8_UNIT 256 /* E4M3's bits, read as float16, are this much too small. */
#define PACKED_AHEAD (TILE_N * AHEAD) /* One stream keeps as much on its way as those of `tile`. */

typedef enum { FP8, INT4, FP4 } Codes;
typedef enum { FLOAT32, BFLOAT16, FLOAT16, E8M0, E4M3 } ScaleType;

/* The same as `Described` in packed.py. `piece` divides `group`, and `stride` is the bytes from one
 * row of x to the next. */
typedef struct Packing {
    const char *scales;
    const uint8_t *zeros;
    const float *factors;
    const int32_t *order;
    int64_t codes, scale_type, scale_lanes, factor_lanes, rows, columns, group, groups, piece, stride;
} Packing;

INLINE int64_t padded(int64_t size) { return (size + BLOCK_N - 1) / BLOCK_N * BLOCK_N; }
INLINE int64_t column_bytes(Codes codes) { return codes == FP8 ? BLOCK_N : BLOCK_N / 2; }

/* Blocks are counted over all strips and their groups. */
INLINE floats scales_of(const Packing *p, int64_t block, int lane, const Codes codes) {
    const int64_t at = block * BLOCK_N + lane;
    if (codes == FP8 && p->scale_lanes == 1) return ((const float *)p->scales)[block] - (floats){0};
    if (codes == FP4) {
        if (p->scale_type == E8M0) return (floats)(load_bytes((const uint8_t *)p->scales + at) << 23);
        return from_float16(load_signed_bytes(p->scales + at) << 7 & 0xBF80);
    }
    if (codes == FP8 || p->scale_type == FLOAT32) return AT(floats, p->scales + 4 * at);
    const halves bits = AT(halves, p->scales + 2 * at);
    return p->scale_type == BFLOAT16 ? from_bfloat16(bits) : from_float16(bits);
}

INLINE floats zeros_of(const Packing *p, int64_t block, int lane, const Codes codes) {
    if (codes == INT4 && p->zeros) return to_floats(load_bytes(p->zeros + block * BLOCK_N + lane));
    return (floats){0} + (float)(codes == INT4 ? INT4_ZERO : codes == FP4 ? FP4_ZERO : 0);
}

/* It includes what `scales_of` and `column_of` leave out. */
INLINE floats factors_of(const Packing *p, int64_t strip, int lane) {
    float unit = p->codes == FP4 ? 0.5f : 1;
    if (p->codes == FP8 || p->scale_type == E4M3) unit *= FP8_UNIT;
    if (p->factor_lanes > 1) return AT(floats, p->factors + strip * BLOCK_N + lane) * unit;
    return (floats){0} + (p->factors ? p->factors[strip] : 1) * unit;
}

/* The integers of columns j and j + 4 of the WORD at `w`, for LANES rows from `lane` on. */
INLINE pairs integers_of(const char *w, int lane, const int j, const Codes codes) {
    const pairs word = AT(pairs, w + 4 * lane);
    if (codes == INT4 && j == 3) return word >> 12;
    if (codes == INT4) return word >> 4 * j & 15;
    static const uint8_t TABLE[] = {FP4_INTEGERS, FP4_INTEGERS, FP4_INTEGERS, FP4_INTEGERS};
    const pairs two = (pairs)look_up(AT(bytes, TABLE), (bytes)(word >> j % 2 * 4 & 0x0F0F));
    if (j < 2) return two & 0xFF;
    return two >> 8;
}

/* Column j of the WORD at `w`, for LANES rows from `lane` on. */
INLINE floats nibbles_of(const char *w, int lane, const int j, const Codes codes) {
    const words code = AT(words, w + 4 * lane) >> 4 * j;
#if LANES == 16
    const floats table = codes == FP4 ? (floats){FP4_INTEGERS}
                                      : (floats){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (floats)_mm512_permutexvar_ps((integers)code, (__m512)table);
#else
    if (codes == INT4) return to_floats(code & 15);
    const words two = (words)integers_of(w, lane, j % 4, codes);
    return j < 4 ? to_floats(two & 0xFFFF) : to_floats(two >> 16);
#endif
}

/* The same for any codes, and for two vectors of rows. */
INLINE void column_of(floats *two, const char *w, int lane, const int j, const Codes codes) {
    if (codes == FP8) {
        const pairs bits = AT(pairs, w + j / 2 * 2 * BLOCK_N + 2 * lane);
        return both_from_float16(two, byte_times_128(bits, j % 2) & 0xBF80);
    }
    two[0] = nibbles_of(w, lane, j, codes), two[1] = nibbles_of(w, lane + LANES, j, codes);
}

/* Of 4-bit weights, which take at least eight times the bytes of their scales. */
INLINE void fetch_scales(const Packing *p, int64_t block, const Codes codes) {
    const int size = codes == FP4 ? 1 : p->scale_type == FLOAT32 ? 4 : 2;
    __builtin_prefetch(p->scales + block * BLOCK_N * size + PACKED_AHEAD / 8, 0, 2);
}

/* What `fetch_ahead` would have asked for by the start of a run at `w`. */
INLINE void fetch_start(const char *w) {
    for (int at = 0; at < PACKED_AHEAD; at += 64) __builtin_prefetch(w + at, 0, 2);
}

/* A pass over `vectors` of rows from `lane` on asks for its share of a later WORD. */
INLINE void fetch_ahead(const char *w, int lane, const int vectors, const Codes codes) {
    const int row_bytes = WORD * column_bytes(codes) / BLOCK_N;
    for (int at = 0; at < vectors * LANES * row_bytes; at += 64)
        __builtin_prefetch(w + PACKED_AHEAD + lane * row_bytes + at, 0, 2);
}
