/* `PackedRows` of fp8.py for rows in host memory, to the same bits. Loops have no branch, so that
 * the compiler makes vectors of them. */
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define SIGN 0x80000000u
#define INFINITE 0x7F800000

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Dtype;

/* A float that is narrower in its exponent too. Codes above `largest` are not finite. */
typedef struct {
    int bits, mantissa, bias;
    int32_t largest, overflow;
} Format;

#define E4M3 ((Format){8, 3, 7, 0x7E, 0x7F})
#define HALF ((Format){16, 10, 15, 0x7BFF, 0x7C00})

INLINE uint32_t bits_of(float x) { uint32_t bits; return memcpy(&bits, &x, 4), bits; }
INLINE float float_of(uint32_t bits) { float x; return memcpy(&x, &bits, 4), x; }
INLINE float power_of_two(int exponent) { return float_of((127 + exponent) << 23); }

/* Drops the lowest `count` bits, rounding to nearest and then to even. */
INLINE uint32_t rounded(uint32_t bits, int count) {
    return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE uint32_t narrow(float x, const Format f) {
    const int32_t size = bits_of(x) & ~SIGN, nan = (1 << (f.bits - 1)) - 1;
    /* Beside this number a float has the steps of the format's subnormals. */
    const float coarse = power_of_two(24 - f.bias - f.mantissa);
    const int32_t subnormal = bits_of(fabsf(x) + coarse) - bits_of(coarse);
    const int32_t normal = rounded(size, 23 - f.mantissa) - ((127 - f.bias) << f.mantissa);
    int32_t code = size < (128 - f.bias) << 23 ? subnormal : normal;
    code = code > f.largest ? f.overflow : code;
    return (size > INFINITE ? nan : code) | (bits_of(x) & SIGN) >> (32 - f.bits);
}

INLINE float widen(uint32_t code, const Format f) {
    const int32_t size = code & ((1 << (f.bits - 1)) - 1), moved = size << (23 - f.mantissa);
    const uint32_t subnormal = bits_of(size * power_of_two(1 - f.bias - f.mantissa));
    uint32_t bits = size < 1 << f.mantissa ? subnormal : moved + ((127 - f.bias) << 23);
    bits = size > f.largest ? moved | INFINITE : bits;
    return float_of(bits | (code << (32 - f.bits) & SIGN));
}

INLINE float get(const void *row, int64_t at, const Dtype dtype) {
    if (dtype == FLOAT32) return ((const float *)row)[at];
    const uint32_t code = ((const uint16_t *)row)[at];
    return dtype == BFLOAT16 ? float_of(code << 16) : widen(code, HALF);
}

INLINE void put(void *row, int64_t at, float x, const Dtype dtype) {
    if (dtype == FLOAT32) ((float *)row)[at] = x;
    else if (dtype == FLOAT16) ((uint16_t *)row)[at] = narrow(x, HALF);
    else ((uint16_t *)row)[at] = x != x ? 0x7FC0 : rounded(bits_of(x), 16);
}

INLINE void pack_row(const char *restrict row, uint8_t *restrict packed, float *scale,
                     int64_t values, const Dtype dtype) {
    int32_t most = 0; /* As integers, a NaN is the largest of all. */
    for (int64_t at = 0; at < values; at++) {
        const int32_t size = bits_of(get(row, at, dtype)) & ~SIGN;
        most = size > most ? size : most;
    }
    const float step = float_of(most) / widen(E4M3.largest, E4M3);
    const float own = *scale = step < FLT_MIN ? FLT_MIN : step;
    for (int64_t at = 0; at < values; at++) packed[at] = narrow(get(row, at, dtype) / own, E4M3);
}

INLINE void unpack_row(char *restrict row, const uint8_t *restrict packed, float scale,
                       int64_t values, const Dtype dtype) {
    for (int64_t at = 0; at < values; at++) put(row, at, widen(packed[at], E4M3) * scale, dtype);
}

typedef struct {
    int64_t values, dtype, packed_bytes; /* Of one row. A packed one ends with its scale. */
} Packing;

/* Gives each dtype a loop of its own. */
#define BY_DTYPE(dtype, function, ...)                     \
    ((dtype) == FLOAT32    ? function(__VA_ARGS__, FLOAT32)  \
     : (dtype) == BFLOAT16 ? function(__VA_ARGS__, BFLOAT16) \
                           : function(__VA_ARGS__, FLOAT16))

static int64_t wide_bytes(const Packing *p) { return p->values * (p->dtype == FLOAT32 ? 4 : 2); }

void pack(const Packing *p, const char *rows, uint8_t *packed, int64_t tokens) {
    for (; tokens--; rows += wide_bytes(p), packed += p->packed_bytes)
        BY_DTYPE(p->dtype, pack_row, rows, packed, (float *)(packed + p->packed_bytes) - 1, p->values);
}

void unpack(const Packing *p, const uint8_t *packed, char *rows, int64_t tokens) {
    for (; tokens--; rows += wide_bytes(p), packed += p->packed_bytes)
        BY_DTYPE(p->dtype, unpack_row, rows, packed, ((float *)(packed + p->packed_bytes))[-1], p->values);
}
