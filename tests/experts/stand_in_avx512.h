/* AVX-512 in plain C, so that a CPU with AVX2 runs the code for vectors of 16 lanes.
 * Given to the compiler with -include, before stand_in_intrinsics.h. */
#include <immintrin.h>

#define __AVX512F__ 1
#define __AVX512VNNI__ 1

/* A function whose result has `value` in each lane i. */
#define LANEWISE(name, result, count, value, ...)                                  \
    static __attribute__((noinline, optimize("O1"))) result name(__VA_ARGS__) { \
        result out;                                                                \
        for (int i = 0; i < count; i++) out[i] = value;                            \
        return out;                                                                \
    }
LANEWISE(from_bytes, __v16si, 16, a[i], __v16qu a)
LANEWISE(from_halves, __v16si, 16, a[i], __v16hu a)
LANEWISE(from_float16s, __v16sf, 16, _cvtsh_ss(a[i]), __v16hu a)
LANEWISE(byte_products, __v32hi, 32, a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1], __v64qu a,
         __v64qi b)
LANEWISE(shuffled, __v64qu, 64, at[i] & 128 ? 0 : a[i / 16 * 16 + at[i] % 16], __v64qu a, __v64qu at)
LANEWISE(permuted, __v16sf, 16, a[at[i] % 16], __v16su at, __v16sf a)
LANEWISE(permuted_halves, __v32hu, 32, a[at[i] % 32], __v32hu at, __v32hu a)
LANEWISE(with_products, __v16si, 16, sum[i] + a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1],
         __v16si sum, __v32hi a, __v32hi b)

static float added(__v16sf a) {
    for (int i = 1; i < 16; i++) a[0] += a[i];
    return a[0];
}

#define _mm512_cvtepu8_epi32(a) from_bytes((__v16qu)(a))
#define _mm512_cvtepu16_epi32(a) from_halves((__v16hu)(a))
#define _mm512_cvtph_ps(a) from_float16s((__v16hu)(a))
#define _mm512_maddubs_epi16(a, b) byte_products((__v64qu)(a), (__v64qi)(b))
#define _mm512_shuffle_epi8(a, at) shuffled((__v64qu)(a), (__v64qu)(at))
#define _mm512_permutexvar_ps(at, a) permuted((__v16su)(at), a)
#define _mm512_permutexvar_epi16(at, a) permuted_halves((__v32hu)(at), (__v32hu)(a))
#define _mm512_dpwssd_epi32(sum, a, b) with_products((__v16si)(sum), (__v32hi)(a), (__v32hi)(b))
#define _mm512_reduce_add_ps added
