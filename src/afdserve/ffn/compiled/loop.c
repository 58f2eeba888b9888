/* What plain_loop.py does for each request: take it, batch it, count it and answer it.
 * library.py has the layouts that Python shares. One thread makes all calls. */
#include <poll.h>
#include <time.h>

#include "scheduler.c"

#include "lanes.c"

#define MARKED_AHEAD 6 /* lanes, whose lines are about as many as a core can wait for at once */

static const int64_t BOUNDS[] = {BATCH_TOKEN_BOUNDS};

typedef struct {
    int64_t requests, batches, tokens, batch_sizes[sizeof BOUNDS / sizeof *BOUNDS];
    double compute_seconds, answer_seconds, attention_seconds;
} WorkCounters;

/* `Queue` in executor.py. All is 0 for an executor that computes on the loop's thread. */
typedef struct {
    int64_t *tables, *done, columns;
    int (*launch)(void *graph, void *stream);
    void *streams[IN_FLIGHT], **graphs;
    int64_t *buckets, bucket_count;
} Queue;

typedef struct {
    int64_t started, in_flight, was_active, due;
    double progress_at;
} Status;

typedef struct {
    Scheduler scheduler; /* First, so that a loop is its scheduler. */
    Queue queue;
    Status *status;
    WorkCounters *counters;
    List due; /* Python is to answer these lanes, or if they are mapped, to refuse their requests. */
    Batch batches[IN_FLIGHT];
} Loop;

static double clock_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

Loop *loop_open(const Policy *policy, const Queue *queue, Status *status, WorkCounters *counters) {
    Loop *loop = calloc(1, sizeof *loop);
    if (!loop) return NULL;
    scheduler_open(&loop->scheduler, policy);
    loop->queue = *queue, loop->status = status, loop->counters = counters;
    return loop;
}

void loop_close(Loop *loop) {
    const List *tracks = &loop->scheduler.tracks;
    for (int64_t at = 0; at < tracks->count; at++) free(tracks->at[at]);
    scheduler_close(&loop->scheduler);
    free(loop->due.at), free(loop);
}

Lane *loop_add(Loop *loop, const Words *words, const Place *place, Usage *usage,
               double *answer_seconds, int64_t capacity, int64_t tenant, int64_t number, bool waits) {
    Lane *lane = malloc(sizeof *lane);
    if (!lane) return NULL;
    *lane = (Lane){.words = *words, .place = *place, .usage = usage,
                   .answer_seconds = answer_seconds, .capacity = capacity};
    if (reserve(&loop->due, loop->scheduler.tracks.count + 1) &&
        scheduler_join(&loop->scheduler, &lane->track, tenant, number, waits))
        return lane;
    return free(lane), NULL;
}

void loop_forget(Loop *loop, Lane *lane) {
    scheduler_forget(&loop->scheduler, &lane->track);
    discard(&loop->due, &lane->track);
    loop->status->due = loop->due.count;
    for (Batch *batch = loop->batches; batch < loop->batches + IN_FLIGHT; batch++)
        for (Part *part = batch->parts; part < batch->parts + batch->count; part++)
            if (part->track == &lane->track) part->track = NULL;
    free(lane);
}

static void make_due(Loop *loop, Lane *lane) {
    append(&loop->due, &lane->track);
    loop->status->due++;
}

Lane *loop_pop_due(Loop *loop) {
    Lane *lane = (Lane *)loop->due.at[0];
    discard(&loop->due, &lane->track);
    loop->status->due--, lane->taken = false;
    return lane;
}

static void answer(Loop *loop, Lane *lane, int64_t tokens, double now) {
    if (lane->words.request) mark_answered(&lane->words, lane->word), lane->taken = false;
    else make_due(loop, lane);
    lane->answered_at = now;
    *lane->answer_seconds += now - lane->seen_at;
    loop->counters->answer_seconds += now - lane->seen_at;
    loop->status->was_active = true;
    scheduler_answered(&loop->scheduler, &lane->track, lane->layer, tokens, now);
}

static void admit(Loop *loop, Lane *lane, int64_t layer, int64_t tokens, double now) {
    if (layer && lane->answered_at && (layer == lane->layer || layer == lane->layer + 1))
        loop->counters->attention_seconds += now - lane->answered_at;
    lane->taken = true, lane->layer = layer, lane->seen_at = now;
    if (tokens) scheduler_add(&loop->scheduler, &lane->track, layer, tokens, now);
    else answer(loop, lane, 0, now);
}

/* A request that Python took from a lane that is not mapped. `place` is NULL if it is as before. */
void loop_admit(Loop *loop, Lane *lane, const Place *place, int64_t layer, int64_t tokens) {
    if (place) lane->place = *place;
    admit(loop, lane, layer, tokens, clock_s());
}

static void scan(Loop *loop, double now) {
    const Scheduler *scheduler = &loop->scheduler;
    for (int64_t at = 0; at < scheduler->tracks.count; at++) {
        Lane *lane = (Lane *)scheduler->tracks.at[at];
        if (lane->taken || !lane->words.request) continue;
        if (!(lane->word = unanswered(&lane->words))) continue;
        const int64_t layer = layer_of(lane->word), tokens = tokens_of(lane->word);
        if (layer < scheduler->policy.layers && tokens <= lane->capacity)
            admit(loop, lane, layer, tokens, now);
        else
            make_due(loop, lane), lane->taken = true;
    }
}

static Batch *batch_numbered(Loop *loop, int64_t serial) {
    return &loop->batches[serial % IN_FLIGHT];
}

/* Answers the `count` oldest batches. */
void loop_finish(Loop *loop, int64_t count) {
    Status *status = loop->status;
    const int64_t first = status->started - status->in_flight + 1;
    const double now = clock_s(), seconds = now - status->progress_at;
    int64_t tokens = 0;
    for (int64_t at = 0; at < count; at++) tokens += batch_numbered(loop, first + at)->tokens;
    status->progress_at = now, status->in_flight -= count, status->was_active = true;
    loop->counters->compute_seconds += seconds;
    for (int64_t at = 0; at < count; at++) {
        const Batch *batch = batch_numbered(loop, first + at);
        for (const Part *part = batch->parts; part < batch->parts + batch->count; part++) {
            const int64_t later = part - batch->parts + MARKED_AHEAD;
            if (later < batch->count) prepare_to_mark((Lane *)batch->parts[later].track);
            Lane *lane = (Lane *)part->track;
            if (batch->of_pieces) scheduler_piece_finished(&loop->scheduler);
            if (!lane) continue;
            lane->usage->tokens += part->tokens;
            lane->usage->compute_seconds += seconds / tokens * part->tokens;
            if (part->start + part->tokens < lane->track.tokens) continue;
            loop->counters->requests++, lane->usage->requests++;
            lane->usage->answer_seconds += now - lane->seen_at;
            answer(loop, lane, lane->track.tokens, now);
        }
    }
}

void loop_collect(Loop *loop) {
    const int64_t *done = loop->queue.done, in_flight = loop->status->in_flight;
    const int64_t first = loop->status->started - in_flight + 1;
    int64_t count = 0;
    while (done && count < in_flight && LOAD(done + (first + count) % IN_FLIGHT)) count++;
    if (count) loop_finish(loop, count);
}

/* Writes the batch's table, and returns whether a graph was launched for it. */
static bool enqueue(const Queue *queue, const Batch *batch, int64_t table) {
    const int64_t cells = MAX_BATCH_REQUESTS * queue->columns;
    int64_t *row = memset(queue->tables + table * cells, 0, cells * sizeof *row);
    for (int64_t at = 0, start = 0; at < batch->count; at++, row += queue->columns) {
        row[0] = start, row[1] = start += batch->parts[at].tokens;
        for (int64_t cell = 0; cell < queue->columns - 2 && cell < MOST_CELLS; cell++)
            row[2 + cell] = cell_of(&batch->parts[at], cell);
    }
    STORE(queue->done + table, 0);
    for (int64_t at = 0; at < queue->bucket_count; at++) {
        const int64_t graph = (batch->layer * queue->bucket_count + at) * IN_FLIGHT + table;
        if (batch->tokens <= queue->buckets[at])
            return !queue->launch(queue->graphs[graph], queue->streams[table]);
    }
    return false;
}

/* Starts the next batch if there is one, and returns it unless a graph is now computing it. */
static Batch *start(Loop *loop, double now) {
    Status *status = loop->status;
    Batch *batch = batch_numbered(loop, status->started + 1);
    if (!scheduler_next_batch(&loop->scheduler, now, status->in_flight, batch)) return NULL;
    if (!status->in_flight) status->progress_at = now;
    status->started++, status->in_flight++;
    int64_t size = 0;
    while (BOUNDS[size] < batch->tokens) size++;
    WorkCounters *counters = loop->counters;
    counters->batches++, counters->tokens += batch->tokens, counters->batch_sizes[size]++;
    const Queue *queue = &loop->queue;
    return queue->tables && enqueue(queue, batch, status->started % IN_FLIGHT) ? NULL : batch;
}

/* Serves for up to `seconds`, and at least looks at each lane once. It returns a batch for Python
 * to start. It returns NULL early if a lane is due, if `bell` (a descriptor, or -1) rings, or if
 * the device is idle and `polling` is false. */
Batch *loop_serve(Loop *loop, double seconds, bool polling, int bell) {
    const Status *status = loop->status;
    struct pollfd rung = {.fd = bell, .events = POLLIN};
    for (const double until = clock_s() + seconds;;) {
        loop_collect(loop);
        const double now = clock_s();
        scan(loop, now);
        Batch *batch = status->in_flight < IN_FLIGHT ? start(loop, now) : NULL;
        if (batch || status->due || now >= until || !(polling || status->in_flight)) return batch;
        if (bell >= 0 && poll(&rung, 1, 0)) return NULL;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}
