/* AMX and AVX-512 bf16 in plain C, to test the logic around them on a CPU that has neither.
 * Given to the compiler with -include. It says nothing of the real instructions or their speed. */
#include <assert.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define STAND_IN static __attribute__((noinline, optimize("O1"))) /* Quick to compile. */

STAND_IN float stand_in_dot(uint32_t a, uint32_t b) {
    const uint32_t bits[4] = {a << 16, b << 16, a & 0xFFFF0000, b & 0xFFFF0000};
    float values[4];
    memcpy(values, bits, sizeof bits);
    return values[0] * values[1] + values[2] * values[3];
}

#if defined(__AVX512F__)
#define __AVX512BF16__ 1
#define _mm512_dpbf16_ps(sum, a, b) stand_in_pairs(sum, (__v16si)(a), (__v16si)(b))
STAND_IN __m512 stand_in_pairs(__m512 sum, __v16si a, __v16si b) {
    for (int lane = 0; lane < 16; lane++) sum[lane] += stand_in_dot(a[lane], b[lane]);
    return sum;
}

#define _mm512_cvtne2ps_pbh(high, low) stand_in_narrow((__v16su)(high), (__v16su)(low))
STAND_IN __v32hu stand_in_narrow(__v16su high, __v16su low) {
    __v32hu out;
    for (int lane = 0; lane < 32; lane++) {
        const uint32_t bits = lane < 16 ? low[lane] : high[lane - 16];
        out[lane] = (bits >> 16) + ((bits & 0xFFFF) + (bits >> 16 & 1) > 0x8000);
    }
    return out;
}
#endif

static __thread union {
    uint32_t pairs[16][16];
    float sums[16][16];
} stand_in_tiles[8];
static __thread int stand_in_configured;

STAND_IN void stand_in_configure(const uint8_t *config) {
    for (int tile = 0; tile < 8; tile++)
        assert(config[0] == 1 && config[16 + 2 * tile] == 64 && config[48 + tile] == 16);
    stand_in_configured = 1;
}

STAND_IN void stand_in_copy(void *to, int64_t to_stride, const void *from, int64_t from_stride) {
    assert(stand_in_configured);
    for (int row = 0; row < 16; row++)
        memcpy((char *)to + row * to_stride, (const char *)from + row * from_stride, 64);
}

STAND_IN void stand_in_multiply(int c, int a, int b) {
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 16; n++)
                stand_in_tiles[c].sums[m][n] +=
                    stand_in_dot(stand_in_tiles[a].pairs[m][k], stand_in_tiles[b].pairs[k][n]);
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define __AMX_BF16__ 1
#define syscall(...) 0
#define _tile_loadconfig(config) stand_in_configure((const uint8_t *)(config))
#define _tile_release() (stand_in_configured = 0)
#define _tile_zero(tile) memset(&stand_in_tiles[tile], 0, sizeof stand_in_tiles[tile])
#define _tile_loadd(tile, from, stride) stand_in_copy(&stand_in_tiles[tile], 64, from, stride)
#define _tile_stored(tile, to, stride) stand_in_copy(to, stride, &stand_in_tiles[tile], 64)
#define _tile_dpbf16ps stand_in_multiply
