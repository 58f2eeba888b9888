/* The policy of scheduler.py and pieces.py, which describe it. The two must decide alike, call for
 * call, and tests/ffn/schedulers.py holds them to that. Constants come from library.py. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define ANY_NUMBER (-1)

typedef struct {
    int64_t waits, wait_timeouts;
    double wait_seconds;
} WaitCounters;

typedef struct {
    int64_t layers, max_tokens, piece_tokens;
    double wait_s, decoding_for_s;
    WaitCounters *counters;
} Policy;

/* A lane, and the one request that it can have here. */
typedef struct {
    int64_t tenant, number;
    bool waits, awaited, owed;
    int64_t layer, tokens, begun;
    double answered_at;
    struct {
        int64_t layer, number, caught_up;
        double since, held_since; /* The last is NAN unless it is held. */
    } group;                      /* The same in all of a group's requests. */
} Track;

/* Some rows of a request. `track` is NULL once the lane has gone. */
typedef struct {
    Track *track;
    int64_t start, tokens;
} Part;

typedef struct {
    int64_t layer, tokens, count, of_pieces;
    Part parts[MAX_BATCH_REQUESTS];
} Batch;

typedef struct {
    int64_t count;
    Track **at;
} List;

typedef struct {
    Policy policy;
    List tracks, queue, large, begun; /* In `queue` a group's requests are neighbours. */
    double idle_s, idle_since;
    int64_t caught_up, pieces_running;
    bool piece_ended;
} Scheduler;

static bool reserve(List *list, int64_t count) {
    Track **grown = realloc(list->at, count * sizeof *grown);
    if (grown) list->at = grown;
    return grown;
}

static void insert(List *list, int64_t at, Track *track) {
    memmove(list->at + at + 1, list->at + at, (list->count++ - at) * sizeof track);
    list->at[at] = track;
}

static void append(List *list, Track *track) { list->at[list->count++] = track; }

static void discard(List *list, const Track *track) {
    for (int64_t at = 0; at < list->count; at++)
        if (list->at[at] == track) {
            memmove(list->at + at, list->at + at + 1, (--list->count - at) * sizeof track);
            return;
        }
}

static double idle_clock(const Scheduler *s, double now) {
    return s->idle_s + fmax(now - s->idle_since, 0);
}

static bool same_group(const Track *a, const Track *b) {
    return a->group.layer == b->group.layer && a->group.number == b->group.number;
}

static void dequeue(Scheduler *s, Track *track) {
    discard(&s->queue, track);
    discard(&s->large, track);
    track->owed = false;
}

static void scheduler_open(Scheduler *s, const Policy *policy) {
    *s = (Scheduler){.policy = *policy, .idle_since = INFINITY};
}

static void scheduler_close(Scheduler *s) {
    free(s->tracks.at), free(s->queue.at), free(s->large.at), free(s->begun.at);
}

/* False if memory ran out. Nothing else allocates. */
static bool scheduler_join(Scheduler *s, Track *track, int64_t tenant, int64_t number, bool waits) {
    const int64_t count = s->tracks.count + 1;
    if (!(reserve(&s->tracks, count) && reserve(&s->queue, count) && reserve(&s->large, count) &&
          reserve(&s->begun, count)))
        return false;
    *track = (Track){.tenant = tenant, .number = number, .waits = waits, .answered_at = -INFINITY};
    append(&s->tracks, track);
    return true;
}

void scheduler_forget(Scheduler *s, Track *track) {
    discard(&s->tracks, track);
    discard(&s->begun, track);
    dequeue(s, track);
}

void scheduler_add(Scheduler *s, Track *track, int64_t layer, int64_t tokens, double now) {
    track->layer = track->group.layer = layer;
    track->tokens = tokens, track->answered_at = INFINITY, track->awaited = track->waits;
    track->group.number = track->waits ? track->number : ANY_NUMBER;
    int64_t at = s->queue.count;
    while (at && !same_group(s->queue.at[at - 1], track)) at--;
    if (at) {
        track->group = s->queue.at[at - 1]->group;
    } else {
        track->group.since = idle_clock(s, now), track->group.held_since = NAN;
        track->group.caught_up = s->caught_up;
    }
    insert(&s->queue, at ? at : s->queue.count, track);
    if (tokens * LONG_TIMES > s->policy.piece_tokens) append(&s->large, track);
}

void scheduler_piece_finished(Scheduler *s) { s->pieces_running--, s->piece_ended = true; }

void scheduler_answered(Scheduler *s, Track *track, int64_t layer, int64_t tokens, double now) {
    track->layer = (layer + 1) % s->policy.layers, track->answered_at = now;
    if (!tokens) track->awaited = track->waits, track->tokens = 0;
}

static bool gives_way(const Scheduler *s, const Track *track, double now) {
    for (int64_t at = 0; at < s->tracks.count; at++) {
        const Track *other = s->tracks.at[at];
        if (other->tenant != track->tenant && other->answered_at + s->policy.decoding_for_s > now &&
            other->tokens <= s->policy.piece_tokens && other->tokens <= track->tokens / LONG_TIMES)
            return true;
    }
    return false;
}

static void put(Batch *batch, Track *track, int64_t start, int64_t tokens) {
    batch->layer = track->group.layer, batch->tokens += tokens;
    batch->parts[batch->count++] = (Part){track, start, tokens};
}

static int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static void take_pieces(Scheduler *s, Batch *batch) {
    const int64_t most = s->policy.piece_tokens;
    for (int64_t at = 0; at < s->begun.count && batch->count < MAX_BATCH_REQUESTS; at++) {
        Track *track = s->begun.at[at];
        const int64_t left = track->tokens - track->begun;
        const int64_t count = divided_up(left, divided_up(left, most));
        if (!batch->count || (track->group.layer == batch->layer && batch->tokens + count <= most))
            put(batch, track, track->begun, count);
    }
    for (const Part *part = batch->parts; part < batch->parts + batch->count; part++) {
        discard(&s->begun, part->track);
        part->track->begun += part->tokens;
        if (part->track->begun < part->track->tokens) append(&s->begun, part->track);
    }
    batch->of_pieces = true, s->pieces_running = batch->count;
}

static void take_group(Scheduler *s, Track **group, int64_t here, Batch *batch) {
    for (int64_t at = 0; at < here; at++) group[at]->group.held_since = NAN;
    for (int64_t at = 0; at < here && at < MAX_BATCH_REQUESTS; at++) {
        if (at && batch->tokens + group[at]->tokens > s->policy.max_tokens) break;
        put(batch, group[at], 0, group[at]->tokens);
    }
    s->queue.count -= batch->count;
    memmove(group, group + batch->count, (s->queue.at + s->queue.count - group) * sizeof *group);
    for (const Part *part = batch->parts; part < batch->parts + batch->count; part++) {
        discard(&s->large, part->track);
        part->track->owed = false, part->track->layer = (batch->layer + 1) % s->policy.layers;
    }
}

static bool awaits_a_lane(const Scheduler *s, Track **group, int64_t here, double now) {
    const int64_t layer = group[0]->group.layer, number = group[0]->group.number;
    int64_t tokens = 0, coming = 0;
    for (int64_t at = 0; at < here; at++) tokens += group[at]->tokens;
    if (number == ANY_NUMBER || tokens >= s->policy.max_tokens || here >= MAX_BATCH_REQUESTS)
        return false;
    const double since = now - ACTIVE_FOR_WAITS * s->policy.wait_s;
    for (int64_t at = 0; at < s->tracks.count; at++) {
        const Track *x = s->tracks.at[at];
        coming += x->awaited && x->number == number && x->layer <= layer && x->answered_at > since;
    }
    return coming > here;
}

/* Fills `batch`, and returns whether it has anything. */
bool scheduler_next_batch(Scheduler *s, double now, bool computing, Batch *batch) {
    batch->count = batch->tokens = batch->of_pieces = 0;
    s->idle_s = idle_clock(s, now), s->idle_since = INFINITY;
    for (int64_t at = 0; at < s->large.count; at++) {
        Track *track = s->large.at[at];
        if (!gives_way(s, track, now)) continue;
        dequeue(s, track), at--;
        track->begun = 0, track->awaited = false;
        append(&s->begun, track);
    }
    bool owed = false;
    for (int64_t at = 0; at < s->queue.count; at++) owed |= s->queue.at[at]->owed |= s->piece_ended;
    s->piece_ended = false;
    if (s->begun.count && !s->pieces_running && !owed) return take_pieces(s, batch), true;

    for (int64_t first = 0, here; first < s->queue.count; first += here) {
        Track **group = s->queue.at + first;
        for (here = 1; first + here < s->queue.count && same_group(*group, group[here]);) here++;
        const bool awaited = awaits_a_lane(s, group, here, now);
        const double held_since = group[0]->group.held_since;
        if (!awaited || s->idle_s - group[0]->group.since >= s->policy.wait_s ||
            s->caught_up - group[0]->group.caught_up >= CATCH_UP_BATCHES) {
            s->caught_up += !awaited;
            if (!isnan(held_since)) {
                WaitCounters *counters = s->policy.counters;
                counters->waits++, counters->wait_timeouts += awaited;
                counters->wait_seconds += now - held_since;
            }
            return take_group(s, group, here, batch), true;
        }
        for (int64_t at = 0; at < here && isnan(held_since); at++) group[at]->group.held_since = now;
    }
    if (!computing) s->idle_since = now;
    return false;
}

double scheduler_patience(const Scheduler *s, double now) {
    if (!s->queue.count) return INFINITY;
    const double start = now - idle_clock(s, now), wait_s = s->policy.wait_s;
    double moment = INFINITY;
    for (int64_t at = 0; at < s->queue.count; at++)
        moment = fmin(moment, start + s->queue.at[at]->group.since + wait_s);
    for (int64_t at = 0; at < s->tracks.count; at++) {
        const double idle_at = s->tracks.at[at]->answered_at + ACTIVE_FOR_WAITS * wait_s;
        if (idle_at > now) moment = fmin(moment, idle_at);
    }
    return fmax(moment - now, 0);
}
