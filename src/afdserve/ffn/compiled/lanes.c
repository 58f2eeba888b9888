/* A lane as the loop sees it. The words are those of lane/layout.py, whose `unanswered` and
 * `mark_answered` these follow. A peer may write anything there, at any moment. */
#include <sys/eventfd.h>

#define LOAD(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)

typedef struct {
    int64_t lanes, requests, tokens;
    double compute_seconds, answer_seconds;
} Usage;

/* `request` is NULL if the lane is not mapped. Python then takes and answers its requests. */
typedef struct {
    int64_t *request;
    int32_t *route[2];
    int64_t *stamp;
    uint8_t *wake;
    int64_t slot, doorbell;
} Words;

/* Where a request lies. Each row that a piece begins later moves a cell on by its stride. */
typedef struct {
    int64_t cells[MOST_CELLS], strides[MOST_CELLS];
} Place;

typedef struct {
    Track track; /* First, so that a track is its lane. */
    Words words;
    Place place;
    Usage *usage;
    double *answer_seconds;
    int64_t capacity, word, layer;
    double seen_at, answered_at;
    bool taken;
} Lane;

static int64_t layer_of(int64_t word) { return word >> TOKEN_BITS & ((1 << LAYER_BITS) - 1); }
static int64_t tokens_of(int64_t word) { return word & ((1 << TOKEN_BITS) - 1); }

/* The request that is routed to our slot and has no stamp yet, or 0. */
static int64_t unanswered(const Words *words) {
    const int64_t word = LOAD(words->request);
    if (LOAD(words->stamp) == word) return 0;
    return LOAD(words->route[word >> SPLIT_SHIFT & 1]) == words->slot ? word : 0;
}

/* The lane's owner polls these words, so writing each would first wait for its cache line. */
static void prepare_to_mark(const Lane *lane) {
    if (!lane || !lane->words.request) return;
    const Words *words = &lane->words;
#ifdef __x86_64__ /* For a generic CPU, GCC would ask only to read them. */
    __asm__("prefetchw %0; prefetchw %1" : : "m"(*words->stamp), "m"(*words->wake));
#else
    __builtin_prefetch(words->stamp, 1), __builtin_prefetch(words->wake, 1);
#endif
}

static void mark_answered(const Words *words, int64_t word) {
    STORE(words->stamp, word);
    if (!tokens_of(word)) return;
    /* A lane that has moved on, because a replica answered first, must not be woken. */
    if (LOAD(words->request) == word) STORE(words->wake, layer_of(word) % WAKE_VALUES + 1);
    /* A bell that cannot be rung only delays its owner. */
    if (words->doorbell >= 0) eventfd_write(words->doorbell, 1);
}

static int64_t cell_of(const Part *part, int64_t at) {
    const Place *place = &((const Lane *)part->track)->place;
    return place->cells[at] + part->start * place->strides[at];
}

/* Copies the first `count` tensors of each request to `staged`, side by side. False, with nothing
 * copied, unless every lane is mapped. */
bool batch_gather(const Batch *batch, const Place *staged, int64_t count) {
    const Part *end = batch->parts + batch->count;
    for (const Part *part = batch->parts; part < end; part++)
        if (!((const Lane *)part->track)->words.request) return false;
    for (int64_t at = 0; at < count; at++) {
        char *to = (char *)staged->cells[at];
        for (const Part *part = batch->parts; part < end; part++)
            to = mempcpy(to, (char *)cell_of(part, at), part->tokens * staged->strides[at]);
    }
    return true;
}

/* Copies tensor `at` back. */
void batch_scatter(const Batch *batch, const Place *staged, int64_t at) {
    const char *from = (char *)staged->cells[at];
    for (const Part *part = batch->parts; part < batch->parts + batch->count; part++) {
        memcpy((char *)cell_of(part, at), from, part->tokens * staged->strides[at]);
        from += part->tokens * staged->strides[at];
    }
}
