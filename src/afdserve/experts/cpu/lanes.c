/* Vectors of this CPU's width, and the few operations on them that C has no operator for. */
#if defined(__AVX512F__)
#define LANES 16
#define WIDEST(name) _mm512_##name
typedef __m512i integers;
#elif defined(__AVX2__)
#define LANES 8
#define WIDEST(name) _mm256_##name
typedef __m256i integers;
#else
#define LANES 4
#endif

/* The vector at an address of any alignment. */
#define AT(type, address) (((struct __attribute__((packed, may_alias)) { type v; } *)(address))->v)
#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count))))
typedef VECTOR(float, LANES) floats;
typedef VECTOR(uint32_t, LANES) words;
typedef VECTOR(int32_t, LANES) ints;
typedef VECTOR(uint16_t, LANES) halves;
typedef VECTOR(uint16_t, 2 * LANES) pairs;
typedef VECTOR(int16_t, 2 * LANES) signed_pairs;
typedef VECTOR(uint8_t, 4 * LANES) bytes;

INLINE floats to_floats(words v) { return __builtin_convertvector((ints)v, floats); }

INLINE words load_bytes(const uint8_t *at) {
#if LANES == 16
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)at));
#elif LANES == 8
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)at));
#else
    return (words){at[0], at[1], at[2], at[3]};
#endif
}

INLINE halves load_signed_bytes(const char *at) {
#if LANES == 16
    return (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)at));
#elif LANES == 8
    return (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)at));
#else
    return __builtin_convertvector(AT(VECTOR(int8_t, LANES), at), halves);
#endif
}

INLINE floats from_bfloat16(halves v) {
#if LANES == 16
    return (floats)((words)_mm512_cvtepu16_epi32((__m256i)v) << 16);
#elif LANES == 8
    return (floats)((words)_mm256_cvtepu16_epi32((__m128i)v) << 16);
#else
    return (floats)(__builtin_convertvector(v, words) << 16);
#endif
}

/* For finite values. */
INLINE floats from_float16(halves v) {
#if LANES == 16
    return (floats)_mm512_cvtph_ps((__m256i)v);
#elif LANES == 8
    return (floats)_mm256_cvtph_ps((__m128i)v);
#else
    return (floats)((ints)from_bfloat16(v) >> 3 & ~0x70000000) * 0x1p112f;
#endif
}

/* The first and the second LANES of v, which are finite float16. */
INLINE void both_from_float16(floats *two, pairs v) {
    union { pairs whole; halves half[2]; } both = {v};
    __asm__("" : "+m"(both)); /* From registers, converting them would take three shuffles more. */
    two[0] = from_float16(both.half[0]), two[1] = from_float16(both.half[1]);
}

/* The low or high byte of each, signed, in the bits from the eighth up. */
INLINE pairs byte_times_128(pairs v, const int high) {
#if LANES > 4
    if (!high) return (pairs)WIDEST(maddubs_epi16)((integers)((pairs){0} + 128), (integers)v);
#endif
    return (pairs)((signed_pairs)(v << (high ? 0 : 8)) >> 1);
}

/* `table` repeats every 16 bytes, and each index is below 16. */
INLINE bytes look_up(bytes table, bytes index) {
#if LANES > 4
    return (bytes)WIDEST(shuffle_epi8)((integers)table, (integers)index);
#else
    for (int lane = 0; lane < 16; lane++) index[lane] = table[index[lane]];
    return index;
#endif
}

/* Each lane gains the dot product of its two pairs of int16. */
INLINE ints add_products(ints sum, pairs a, pairs b) {
#if defined(__AVX512VNNI__)
    return (ints)_mm512_dpwssd_epi32((integers)sum, (integers)a, (integers)b);
#elif LANES > 4
    sum += (ints)WIDEST(madd_epi16)((integers)a, (integers)b);
    __asm__ volatile("" : "+v"(sum)); /* Else GCC puts off the additions, and spills the products. */
    return sum;
#else
    const ints low_a = (ints)((words)a << 16) >> 16, low_b = (ints)((words)b << 16) >> 16;
    return sum + low_a * low_b + ((ints)a >> 16) * ((ints)b >> 16);
#endif
}

INLINE float float_of(uint32_t bits) {
    return (union { uint32_t bits; float value; }){.bits = bits}.value;
}

INLINE float widen(uint16_t half) { return float_of((uint32_t)half << 16); }

INLINE uint32_t bits_of(float value) {
    return (union { float value; uint32_t bits; }){.value = value}.bits;
}

/* To the nearest bfloat16, and ties to even. */
INLINE uint16_t narrow(float value) {
    const uint32_t bits = bits_of(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* Each lane has its two values in bfloat16, rounded as by `narrow`. */
INLINE pairs narrow_pairs(floats low, floats high) {
#if defined(__AVX512BF16__)
    const words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (pairs)_mm512_permutexvar_epi16((integers)(lane | (lane + 16) << 16),
                                           (integers)_mm512_cvtne2ps_pbh((__m512)high, (__m512)low));
#else
    const words a = (words)low, b = (words)high;
    return (pairs)((a + 0x7FFF + (a >> 16 & 1)) >> 16 | ((b + 0x7FFF + (b >> 16 & 1)) & 0xFFFF0000));
#endif
}
