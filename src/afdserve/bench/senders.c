/* The senders' thread. In Python it would take longer over 64 senders than the rank that it times. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

typedef struct {
    int64_t *request, *stamp;
    int64_t tokens, rings, layer;
    double steps_left, due, dispatched_at; /* `due` is 0 while a request is with the experts. */
} Sender;

typedef struct {
    double sender, layer, dispatched_at, seen_at;
} Answer;

static double clock_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Runs until every sender has stopped, `room` answers are noted, or none has come for `silence_s`.
 * Returns how many it noted. A sender with no end to its steps stops once the others have. */
int64_t drive(Sender *senders, int64_t count, Answer *answers, int64_t room, void ring(int64_t),
              int64_t layers, double attention_s, double pause_s, double silence_s) {
    int64_t noted = 0, running = 0, finite = 0;
    for (Sender *x = senders; x < senders + count; x++)
        running += x->steps_left > 0, finite += x->steps_left > 0 && isfinite(x->steps_left);
    bool answered[count];
    for (double now = clock_s(), progress_at = now; running && now < progress_at + silence_s;) {
        /* Real senders look at their lanes all at once, so no clock is read between these. */
        for (Sender *x = senders; x < senders + count; x++)
            answered[x - senders] = !x->due && __atomic_load_n(x->stamp, __ATOMIC_ACQUIRE) == *x->request;
        now = clock_s();
        for (Sender *x = senders; x < senders + count; x++) {
            if (!x->steps_left || x->due > now) continue;
            if (x->due) {
                const int64_t sequence = (*x->request >> SEQUENCE_SHIFT) + 1;
                const int64_t word = sequence << SEQUENCE_SHIFT | x->layer << TOKEN_BITS | x->tokens;
                x->dispatched_at = clock_s(), x->due = 0;
                __atomic_store_n(x->request, word, __ATOMIC_RELEASE);
                if (x->rings || !x->layer) ring(x - senders);
            } else if (answered[x - senders]) {
                progress_at = now;
                answers[noted++] = (Answer){x - senders, x->layer, x->dispatched_at, progress_at};
                x->layer = (x->layer + 1) % layers, x->due = progress_at + attention_s;
                if (!x->layer) {
                    x->due += pause_s * drand48();
                    if (!--x->steps_left) running--, finite--;
                    else if (!finite) running--, x->steps_left = 0;
                }
                if (noted == room) return noted;
            }
        }
    }
    return noted;
}
