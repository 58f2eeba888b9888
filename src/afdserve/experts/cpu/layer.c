/* A whole layer of routed experts in one call; `reference_experts` says what it computes.
 *
 * A pick is one of a token's top_k choices. The picks of experts held here become rows, sorted by
 * expert.
 */
#include "grouped_matmul.c"
#include "activation.c"

#define SUMMED_COLUMNS 256

/* The same as `_Layer` in layer.py. Biases are float32, or null, and so are the packings of
 * plain matrices. `row_floats` is room for any row of x or y. */
typedef struct {
    const char *up, *down;
    const float *up_bias, *down_bias;
    const Packing *up_packing, *down_packing;
    int64_t experts, hidden, width, activation, weight_on_input, row_floats;
} Layer;

/* In the stored columns' order, with zeros for their padding. */
static void store_packed_row(const Product *p, int64_t row, const float *given, int64_t expert,
                             Format format) {
    const int64_t k = p->k, columns = p->packing->columns;
    const int32_t *order = p->packing->order;
    char *to = (char *)p->x + row * p->packing->stride;
    float arranged[k];
    const float *values = order || columns < k ? arranged : given;
    for (int64_t i = 0; values == arranged && i < k; i++)
        arranged[i] = i >= columns ? 0 : given[order ? order[expert * columns + i] : i];
    if (format != PANELS) return store_pieces(to, values, k, p->packing->piece, format);
    for (int64_t i = 0; i < k; i++) ((uint16_t *)to)[i] = narrow(values[i]);
}

static void store_row(const Product *p, int64_t row, const float *values) {
    const int64_t k = p->k;
    const Format format = p->format;
    char *x = (char *)p->x;
    if (p->packing) {
        int64_t g = 0;
        while (p->starts[g + 1] <= row) g++;
        store_packed_row(p, row, values, p->experts[g], format_of(p, p->starts[g + 1] - p->starts[g]));
    } else if (format == PANELS) {
        uint32_t *panel = (uint32_t *)x + row / PANEL * PANEL * k / 2 + row % PANEL;
        for (int64_t i = 0; i < k / 2; i++)
            panel[i * PANEL] = narrow(values[2 * i]) | (uint32_t)narrow(values[2 * i + 1]) << 16;
    } else if (format == PAIRS) {
        for (int64_t i = 0; i < k; i++) ((uint16_t *)x)[row * k + i] = narrow(values[i]);
    } else {
        memcpy(x + row * k * 4, values, k * 4);
    }
}

static void add_bias(float *y, const float *biases, int64_t at, int64_t count) {
    for (int64_t i = 0; biases && i < count; i++) y[i] += biases[at + i];
}

/* Reads each id once, since a peer may rewrite its lane. An expert held elsewhere becomes -1. */
static void read_ids(const volatile int32_t *given, int32_t *ids, int64_t picks, int64_t first,
                     int64_t held, int64_t *load) {
    for (int64_t pick = 0; pick < picks; pick++) {
        const int64_t expert = given[pick] - first;
        ids[pick] = expert >= 0 && expert < held ? expert : -1;
        if (load && ids[pick] >= 0) load[expert]++;
    }
}

/* Fills `experts` and `starts` as a Product wants them, and returns the number of groups. The row
 * of a pick whose expert is elsewhere is -1. */
static int64_t sort_picks(const int32_t *ids, int64_t picks, int64_t held, int64_t *experts,
                          int64_t *starts, int32_t *row_of_pick, int32_t *pick_of_row) {
    int64_t next[held], groups = 0;
    memset(next, 0, sizeof next);
    for (int64_t pick = 0; pick < picks; pick++)
        if (ids[pick] >= 0) next[ids[pick]]++;
    starts[0] = 0;
    for (int64_t expert = 0; expert < held; expert++) {
        if (!next[expert]) continue;
        experts[groups] = expert;
        starts[groups + 1] = starts[groups] + next[expert];
        next[expert] = starts[groups++];
    }
    for (int64_t pick = 0; pick < picks; pick++) {
        row_of_pick[pick] = ids[pick] >= 0 ? next[ids[pick]]++ : -1;
        if (row_of_pick[pick] >= 0) pick_of_row[row_of_pick[pick]] = pick;
    }
    return groups;
}

/* `hidden` and `out` are bfloat16 if `halved`, else float32. The id `first` names the layer's first
 * expert. `load`, unless null, counts each expert's picks. `scratch` is aligned, and has
 * 2 * row_floats + 3 floats for each pick, with the picks rounded up to whole panels. */
void expert_layer(const Layer *layer, const void *hidden, const int32_t *given_ids,
                  const float *weights, void *out, int64_t *load, float *scratch, int64_t first,
                  int64_t tokens, int64_t top_k, int64_t halved, int64_t format, int64_t many,
                  int64_t threads) {
    const int64_t h = layer->hidden, width = layer->width, picks = tokens * top_k;
    const int64_t room = (picks + PANEL - 1) / PANEL * PANEL * layer->row_floats;
    char *x = (char *)scratch;
    float *y = scratch + room;
    int32_t *ids = (int32_t *)(y + room), *row_of_pick = ids + picks, *pick_of_row = ids + 2 * picks;
    read_ids(given_ids, ids, picks, first, layer->experts, load);
    int64_t experts[layer->experts], starts[layer->experts + 1];
    const int64_t groups =
        sort_picks(ids, picks, layer->experts, experts, starts, row_of_pick, pick_of_row);
    const int64_t rows = starts[groups];
    const int64_t together = format == PANELS ? PANEL : 1; /* A panel's rows share cache lines. */
    const int64_t lines = projections(layer->activation) * width;
    Product up = {x, layer->up, y, experts, starts, groups, lines, h, format, many, layer->up_packing};
    Product down = {x, layer->down, y, experts, starts, groups, h, width, format, many,
                    layer->down_packing};
    if (up.packing) up.n = padded(up.n), up.k = down.n = padded(h), down.k = padded(width);
    Cores cores = {0};

#pragma omp parallel num_threads(threads)
    {
        take_a_core(&cores);
#pragma omp for schedule(static, together)
        for (int64_t row = 0; row < rows; row++) {
            const int64_t pick = pick_of_row[row], at = pick / top_k * h;
            const float scale = layer->weight_on_input ? weights[pick] : 1;
            float values[h];
            for (int64_t i = 0; i < h; i++)
                values[i] = scale * (halved ? widen(((const uint16_t *)hidden)[at + i])
                                            : ((const float *)hidden)[at + i]);
            store_row(&up, row, values);
        }
        multiply(&up);
#pragma omp for schedule(static, together)
        for (int64_t row = 0; row < rows; row++) {
            float *projected = y + row * up.n, values[width];
            add_bias(projected, layer->up_bias, ids[pick_of_row[row]] * lines, lines);
            activate(values, projected, width, layer->activation);
            store_row(&down, row, values);
        }
        multiply(&down);
#pragma omp for collapse(2) nowait
        for (int64_t token = 0; token < tokens; token++)
            for (int64_t j = 0; j < h; j += SUMMED_COLUMNS) {
                const int64_t columns = MIN(SUMMED_COLUMNS, h - j), at = token * h + j;
                float sums[SUMMED_COLUMNS] = {0};
                for (int64_t pick = token * top_k; pick < (token + 1) * top_k; pick++) {
                    if (row_of_pick[pick] < 0) continue;
                    const float scale = layer->weight_on_input ? 1 : weights[pick];
                    float *values = y + row_of_pick[pick] * down.n + j;
                    add_bias(values, layer->down_bias, ids[pick] * h + j, columns);
                    for (int64_t i = 0; i < columns; i++) sums[i] += scale * values[i];
                }
                for (int64_t i = 0; i < columns; i++) {
                    if (halved) ((uint16_t *)out)[at + i] = narrow(sums[i]);
                    else ((float *)out)[at + i] = sums[i];
                }
            }
    }
}

/* y [rows, padded n] = values [rows, k] @ w.T for one packed matrix. `x` has room for rows + PANEL. */
void packed_linear(const Packing *packing, const char *w, const float *values, char *x, float *y,
                   int64_t rows, int64_t format, int64_t many, int64_t threads) {
    const int64_t experts[] = {0}, starts[] = {0, rows}, k = packing->columns;
    Product product = {x, w, y, experts, starts, 1, padded(packing->rows), padded(k), format, many,
                       packing};
    Cores cores = {0};
#pragma omp parallel num_threads(threads)
    {
        take_a_core(&cores);
#pragma omp for
        for (int64_t row = 0; row < rows; row++) store_row(&product, row, values + row * k);
        multiply(&product);
    }
}
