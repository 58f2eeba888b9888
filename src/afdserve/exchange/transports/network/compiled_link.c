/* An FFN rank's end of one `network` link, on that link's thread. compiled_link.py describes it.
 * The frames are those of control/channel.py, and the peer may send anything. */
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "fp8.c"

#define LENGTH_BYTES 4
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef enum { SILENT, OTHER_FRAME, BETWEEN_ANSWERS } Outcome; /* A failure is its errno, negated. */

/* The same as `_Lane` in compiled_link.py. */
typedef struct {
    int64_t *request, *stamp;
    char *picks, *weights, *rows, *answer, *answered;
    int64_t answered_bytes, capacity;
    int64_t owed; /* The request whose answer the socket has yet to take whole, or 0. */
} Lane;

/* The same as `_Link` there. Rows that do not travel on the socket have no bytes. */
typedef struct {
    int64_t socket, bell, loop_bell, limit, layers, routing_bytes, row_bytes, answer_bytes, count;
    Lane *lanes;
    char *buffer; /* It starts with a frame, and has room for the longest and READ_BYTES. */
    int64_t buffered;
    Lane *filling, *sending;
    int64_t word, filled, sent;
    /* No `values` unless the payload is FP8. The experts' rows then lie at `answer`, and their
     * results at `rows`, as in `Fp8Lane`. */
    Packing packing;
} Link;

typedef struct {
    const uint8_t *at, *end;
    bool sound;
} Reader;

static void expect(Reader *r, const char *text) {
    const int64_t size = strlen(text);
    r->sound = r->sound && r->end - r->at >= size && !memcmp(r->at, text, size);
    r->at += r->sound ? size : 0;
}

static int64_t big_endian(Reader *r, int size) {
    int64_t value = 0;
    r->sound = r->sound && r->end - r->at >= size;
    while (r->sound && size--) value = value << 8 | *r->at++;
    return value;
}

/* MessagePack has tags for one, two and four bytes, from `first` on. */
static int64_t after_tag(Reader *r, int64_t tag, int first) {
    r->sound = r->sound && tag >= first && tag < first + 3;
    return r->sound ? big_endian(r, 1 << (tag - first)) : 0;
}

static int64_t number(Reader *r, const char *key) {
    expect(r, key);
    const int64_t tag = big_endian(r, 1);
    return tag < 0x80 ? tag : after_tag(r, tag, 0xCC);
}

typedef struct {
    Lane *lane; /* NULL unless the message is a Dispatch that may be served. */
    int64_t layer, tokens;
    const uint8_t *routing;
} Dispatch;

static Dispatch parse(const Link *link, int64_t length) {
    const uint8_t *body = (const uint8_t *)link->buffer + LENGTH_BYTES;
    Reader r = {body, body + length, true};
    expect(&r, "\x85\xa4" "type" "\xa8" "Dispatch");
    const int64_t lane = number(&r, "\xa4" "lane"), layer = number(&r, "\xa5" "layer");
    const int64_t tokens = number(&r, "\xa6" "tokens");
    expect(&r, "\xa7" "routing");
    const int64_t size = after_tag(&r, big_endian(&r, 1), 0xC4);
    const bool valid = r.sound && size == r.end - r.at && lane < link->count &&
                       layer < link->layers && tokens <= link->lanes[lane].capacity &&
                       size == tokens * link->routing_bytes && !link->lanes[lane].owed;
    return (Dispatch){valid ? &link->lanes[lane] : NULL, layer, tokens, r.at};
}

static int64_t tokens_of(int64_t word) { return word & ((1 << TOKEN_BITS) - 1); }

static void publish(Link *link) {
    Lane *lane = link->filling;
    if (link->packing.values)
        unpack(&link->packing, (uint8_t *)lane->rows, lane->answer, tokens_of(link->word));
    __atomic_store_n(&lane->owed, tokens_of(link->word) ? link->word : 0, __ATOMIC_RELEASE);
    __atomic_store_n(lane->request, link->word, __ATOMIC_RELEASE);
    eventfd_write(link->loop_bell, 1);
    link->filling = NULL;
}

/* The frame is the buffer's first `size` bytes. Whatever of its rows follows goes to the lane. */
static void begin(Link *link, Dispatch dispatch, int64_t size) {
    Lane *lane = link->filling = dispatch.lane;
    const int64_t half = dispatch.tokens * link->routing_bytes / 2;
    const int64_t sequence = ((*lane->request >> SEQUENCE_SHIFT) + 1) & SEQUENCE_MASK;
    link->word = sequence << SEQUENCE_SHIFT | dispatch.layer << TOKEN_BITS | dispatch.tokens;
    memcpy(lane->picks, dispatch.routing, half);
    memcpy(lane->weights, dispatch.routing + half, half);
    link->filled = MIN(link->buffered - size, dispatch.tokens * link->row_bytes);
    if (link->filled) memcpy(lane->rows, link->buffer + size, link->filled);
    link->buffered -= size + link->filled;
    memmove(link->buffer, link->buffer + size + link->filled, link->buffered);
}

/* This and the next two return 1 after any progress, 0 if they must wait, or else a failure. */
static int read_into(const Link *link, char *to, int64_t *count, int64_t most) {
    const ssize_t got = recv(link->socket, to + *count, most, MSG_DONTWAIT);
    if (got < 0) return errno == EAGAIN || errno == EINTR ? 0 : -errno;
    *count += got;
    return got ? 1 : -ECONNRESET;
}

/* Sets `is_other` at a frame that Python must read, which is whole or else over the limit. */
static int receive(Link *link, bool *is_other) {
    if (link->filling) {
        const int64_t left = tokens_of(link->word) * link->row_bytes - link->filled;
        if (left) return read_into(link, link->filling->rows, &link->filled, left);
        return publish(link), 1;
    }
    uint32_t length = 0;
    if (link->buffered >= LENGTH_BYTES) memcpy(&length, link->buffer, LENGTH_BYTES);
    if (length > link->limit) return *is_other = true, 0;
    int64_t size = LENGTH_BYTES + (int64_t)length;
    if (link->buffered >= size) {
        const Dispatch dispatch = parse(link, length);
        if (!dispatch.lane) return *is_other = true, 0;
        if (dispatch.tokens && link->row_bytes) size += -size & (ROW_ALIGNMENT - 1);
        if (link->buffered >= size) return begin(link, dispatch, size), 1;
    }
    return read_into(link, link->buffer, &link->buffered, MAX(size - link->buffered, READ_BYTES));
}

static void begin_answer(Link *link, Lane *lane) {
    if (link->packing.values)
        pack(&link->packing, lane->rows, (uint8_t *)lane->answer, tokens_of(lane->owed));
    link->sending = lane, link->sent = 0;
}

static int answer(Link *link) {
    for (Lane *lane = link->lanes; !link->sending && lane < link->lanes + link->count; lane++)
        if (lane->owed && __atomic_load_n(lane->stamp, __ATOMIC_ACQUIRE) == lane->owed)
            begin_answer(link, lane);
    Lane *lane = link->sending;
    if (!lane) return 0;
    const int64_t head = MIN(link->sent, lane->answered_bytes), rows = link->sent - head;
    struct iovec parts[] = {{lane->answered + head, lane->answered_bytes - head},
                            {lane->answer + rows, tokens_of(lane->owed) * link->answer_bytes - rows}};
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    const ssize_t sent = sendmsg(link->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN || errno == EINTR ? 0 : -errno;
    link->sent += sent;
    if ((size_t)sent < parts[0].iov_len + parts[1].iov_len) return 1;
    __atomic_store_n(&lane->owed, 0, __ATOMIC_RELEASE);
    return link->sending = NULL, 1;
}

/* Until another kind of frame has come, or nothing has moved for `patience_ms`. If Python
 * `would_send`, also until no answer is half sent. */
int carry(Link *link, int patience_ms, bool would_send) {
    for (bool is_other = false;;) {
        const int sent = answer(link), received = receive(link, &is_other);
        if (sent < 0 || received < 0) return MIN(sent, received);
        if (is_other) return OTHER_FRAME;
        if (would_send && !link->sending) return BETWEEN_ANSWERS;
        if (sent || received) continue;
        struct pollfd watched[] = {
            {link->socket, POLLIN | (link->sending ? POLLOUT : 0)},
            {link->bell, POLLIN},
        };
        const int ready = poll(watched, 2, patience_ms);
        if (!ready) return SILENT;
        if (ready < 0 && errno != EINTR) return -errno;
        eventfd_t rings;
        if (watched[1].revents) eventfd_read(link->bell, &rings);
    }
}
