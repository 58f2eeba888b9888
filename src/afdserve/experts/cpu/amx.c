/* y = x @ w.T on AMX tiles.
 *
 * The tiles compute w @ x.T, because then the weights are used as they are stored and only x is
 * rearranged, into panels. A panel may hold rows of several groups; each keeps only its own sums.
 */
#include <sys/syscall.h>
#include <unistd.h>

#define REQUEST_PERMISSION 0x1023
#define TILE_DATA 18

static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} __attribute__((aligned(64))) TILE_SHAPES = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
    .rows = {16, 16, 16, 16, 16, 16, 16, 16},
};

/* Linux lets a process use the tiles only once it has asked. */
static int amx_allowed(void) { return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0; }

static void keep_sums(const Block *b, float sums[BLOCK_N][PANEL], int64_t first, int64_t j) {
    for (int64_t row = MAX(first, b->start); row < MIN(first + PANEL, b->stop); row++)
        for (int i = 0; i < BLOCK_N; i++) b->y[row * b->n + j + i] = sums[i][row - first];
}

/* Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 inputs. */
static void amx_block(const Block b) {
    const int64_t stride = 2 * b.k, lowest = b.start / PANEL * PANEL;
    const int64_t passes = (b.stop - lowest + 2 * PANEL - 1) / (2 * PANEL);
    const int64_t lines = (BLOCK_N + passes - 1) / passes;
    float sums[BLOCK_N][PANEL] __attribute__((aligned(64)));
    _tile_loadconfig(&TILE_SHAPES);
    for (int64_t j = 0; j < b.columns; j += BLOCK_N) {
        /* The next columns' weights are fetched at an even pace while these are in use. */
        const char *w = b.w + j * stride, *ahead = w + BLOCK_N * stride;
        for (int64_t first = lowest; first < b.stop; first += 2 * PANEL) {
            const char *x = b.x + first * stride;
            const int two_panels = first + PANEL < b.stop;
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
            for (int64_t at = 0; at < stride; at += 64) {
                for (int line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
                _tile_loadd(4, w + at, stride);
                _tile_loadd(6, x + at * PANEL, 64);
                _tile_dpbf16ps(0, 4, 6);
                _tile_loadd(5, w + 16 * stride + at, stride);
                _tile_dpbf16ps(1, 5, 6);
                if (two_panels) {
                    _tile_loadd(7, x + (stride + at) * PANEL, 64);
                    _tile_dpbf16ps(2, 4, 7);
                    _tile_dpbf16ps(3, 5, 7);
                }
            }
            _tile_stored(0, sums[0], 64);
            _tile_stored(1, sums[16], 64);
            keep_sums(&b, sums, first, j);
            if (two_panels) {
                _tile_stored(2, sums[0], 64);
                _tile_stored(3, sums[16], 64);
                keep_sums(&b, sums, first + PANEL, j);
            }
        }
    }
    _tile_release();
}
