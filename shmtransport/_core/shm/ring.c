/* A channel over single-producer, single-consumer rings in shared memory, one for each direction.
 *
 * HOW A MESSAGE CROSSES THE RING
 *
 * The writer cuts a message into records, so a message of any size streams through a ring of any
 * size. `produced` and `consumed` count the bytes of ring that have ever been written and read.
 *
 *              consumed                                            produced
 *              v                                                   v
 *     ... free | tag, length, payload | tag, length, payload | ... | 0 | free ...
 *                first record           later record                 next tag
 *
 *     writer (write_record)                     reader (ring_receive)
 *     1. wait until `consumed` leaves space
 *     2. zero the tag after the record
 *     3. copy the payload in
 *     4. store the tag (release)  ------------> 5. load the tag (acquire), and validate it
 *        store `produced`                       6. copy the payload out
 *     1. load `consumed`  <-------------------- 7. store `consumed`
 *
 * The reader polls the tag and not `produced`, which saves a small message one cache miss. Step 2
 * keeps it from mistaking old payload for the next tag. The release in step 4 makes steps 2 and 3
 * visible first, and step 7 keeps the writer off a record until it has been copied out. There is no
 * lock, so a process that is killed at any point leaves the ring consistent.
 *
 * ABANDONING A SEND
 *
 * A message counts as sent once its last record is published. To abandon it before then, the writer
 * simply starts the next message. The reader finds a first record where it expected a later one,
 * and returns SHMT_ABANDONED.
 *
 * WAKE-UPS
 *
 * An end sends a wake-up only if the other end has asked for one. A waiter stores a new number
 * in its `requests`, checks the ring once more, and sleeps. The other end stores its counter, and
 * then loads the requests. These stores and loads are sequentially consistent, so either the waiter
 * sees the progress or the other end sees the request. A blocking call is woken through a futex. A
 * caller that polls a descriptor is woken by a byte on the socket.
 *
 * DEATH AND CORRUPTION
 *
 * Each end has a liveness futex (liveness.h), which it marks when it closes, and which the kernel
 * marks when it dies. A death wakes nobody, so no sleep is longer than SHMT_CHECK_INTERVAL, and
 * registry.c checks on behalf of those who poll. A hang-up on the socket is the fallback. The
 * reader receives every published record before it reports that the peer is gone.
 *
 * Whatever is read from the segment is validated before use. An end that finds an impossible value
 * returns SHMT_CORRUPT from then on.
 */
#include "ring.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "../wait.h"
#include "ring_view.h"

/* A message this large would not stay in the cache, so the reader bypasses the cache. */
#define UNCACHED_FROM_BYTES (32 << 20)

typedef struct {
    shmt_channel channel;
    shmt_segment segment;
    shmt_side *mine, *theirs;
    atomic_bool corrupt, hung_up, armed; /* `armed`: we have stored a socket request for data */

    ring_view in, out;
    uint64_t mark;      /* SHMT_REFERENCE_MARK while a reference is being sent, and else 0 */
    uint64_t committed; /* the position at which the last whole message that we sent ends */
    uint64_t taken;     /* a private copy of `mine->taken` */
    shmt_busy_poll busy_poll;
} ring;

/* Also tells the peer, so that it does not wait for an end that has stopped using the ring. */
static shmt_status mark_corrupt(ring *self) {
    atomic_store(&self->corrupt, true);
    atomic_store(&self->mine->liveness.futex, SHMT_LIVENESS_CORRUPT);
    return SHMT_CORRUPT;
}

static shmt_status peer_status(ring *self) {
    if (atomic_load_explicit(&self->corrupt, memory_order_relaxed)) return SHMT_CORRUPT;
    bool hung_up = atomic_load_explicit(&self->hung_up, memory_order_acquire);
    shmt_status status = shmt_liveness_status(&self->theirs->liveness);
    if (status == SHMT_CORRUPT) return mark_corrupt(self);
    return status == SHMT_OK && hung_up ? SHMT_PEER_DIED : status;
}

/* Serves the peer's wake-up requests for this event. Call it after a sequentially consistent store
 * of the counter: then either the peer sees that store, or we see its request. */
static inline void wake_peer(ring *self, ring_view *view, unsigned event) {
    shmt_wakeup_request *request = &self->theirs->requests[event];
    uint32_t number = atomic_load(&request->futex_request);
    if (number != view->futex_served) {
        view->futex_served = number;
        shmt_futex_wake(&self->mine->wakeups[event]);
    }
    number = atomic_load(&request->socket_request);
    if (number != view->socket_served) {
        view->socket_served = number;
        send(self->channel.socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

/* Sending. */

/* Loads the peer's counter only if the cached value is not enough, because that is a cache miss. */
static inline bool has_space(ring *self) {
    ring_view *out = &self->out;
    if (fits_after(out, out->seen_consumed)) return true;
    uint64_t consumed = shmt_unscramble(atomic_load(&self->theirs->consumed));
    if (consumed < out->seen_consumed || consumed > out->position)
        mark_corrupt(self);
    else
        out->seen_consumed = consumed;
    return fits_after(out, out->seen_consumed);
}

static shmt_status ring_send(shmt_channel *channel, const shmt_part *parts, uint64_t length) {
    ring *self = (ring *)channel;
    ring_view *out = &self->out;
    shmt_cursor source = {parts, out->sent};
    uint64_t pause_at = out->sent + shmt_step(channel, bytes_per_call(out));
    /* Long records give more throughput, and short ones give a lone message less latency. */
    if (!out->sent && length > 2 * RECORD_BYTES)
        out->streaming = shmt_unscramble(atomic_load(&self->theirs->consumed)) != out->position;
    do {
        shmt_status status = peer_status(self);
        if (status != SHMT_OK) return status;
        uint64_t payload = plan_record(out, length);
        if (out->sent >= pause_at || !has_space(self)) return SHMT_AGAIN;
        if (channel->commit != SHMT_COMMIT_NOW && payload == length - out->sent) {
            channel->commit = SHMT_COMMIT_READY;
            return SHMT_AGAIN;
        }
        write_record(out, self->mine, &source, payload, length | self->mark);
        wake_peer(self, out, SHMT_DATA);
        channel->bytes_out += payload;
    } while (out->sent < length);
    out->sent = 0;
    self->committed = out->position;
    return SHMT_OK;
}

static void ring_abandon(shmt_channel *channel) { ((ring *)channel)->out.sent = 0; }

/* A reference fits in one slot, so it is always one record. */
shmt_status shmt_ring_send_reference(shmt_channel *channel, const shmt_reference *reference) {
    ring *self = (ring *)channel;
    self->mark = SHMT_REFERENCE_MARK;
    shmt_status status =
        ring_send(channel, &(shmt_part){reference, sizeof *reference}, sizeof *reference);
    self->mark = 0;
    return status;
}

shmt_status shmt_ring_await_reader(shmt_channel *channel, uint64_t max_unread) {
    ring *self = (ring *)channel;
    self->out.needed = self->out.capacity - (max_unread + 1) * SHMT_SLOT;
    shmt_status status = peer_status(self);
    return status == SHMT_OK && !has_space(self) ? SHMT_AGAIN : status;
}

/* Receiving. */

static uint64_t current_tag(ring *self) {
    return atomic_load_explicit(&current_record(&self->in)->tag, memory_order_acquire);
}

/* Detects a tag or a counter that was overwritten. It would look like an empty or a full ring, and
 * both ends would wait for ever. */
static bool reader_is_stuck(ring *self) {
    uint64_t position = self->in.position;
    return (shmt_unscramble(atomic_load(&self->theirs->produced)) > position &&
            !current_tag(self)) ||
           atomic_load_explicit(&self->mine->taken, memory_order_relaxed) !=
               shmt_scramble(self->taken) ||
           atomic_load_explicit(&self->mine->consumed, memory_order_relaxed) !=
               shmt_scramble(position);
}

/* Loads the next record's tag. The peer's close or death is reported only if there is none. */
static shmt_status next_tag(ring *self, uint64_t *tag) {
    if (atomic_load_explicit(&self->corrupt, memory_order_relaxed)) return SHMT_CORRUPT;
    if ((*tag = current_tag(self))) return SHMT_OK;
    shmt_status status = peer_status(self);
    if (status == SHMT_OK) return SHMT_AGAIN;
    if (status == SHMT_CORRUPT) return status;
    /* The peer may have published a record between our first load and its exit. */
    if ((*tag = current_tag(self))) return SHMT_OK;
    return reader_is_stuck(self) ? mark_corrupt(self) : status;
}

/* Returns whether the tag has this kind, and the record number that is due. */
static bool is_next(const ring *self, uint64_t tag, unsigned kind) {
    return tag == shmt_tag(self->in.number, kind, shmt_tag_payload(tag));
}

static shmt_status begin_reference(ring *self, uint64_t tag) {
    shmt_channel *channel = &self->channel;
    shmt_reference reference;
    memcpy(&reference, current_record(&self->in)->payload, sizeof reference);
    if (tag != shmt_tag(self->in.number, SHMT_FIRST_RECORD, sizeof reference) ||
        reference.length > channel->max_message_bytes)
        return mark_corrupt(self);
    channel->incoming.length = reference.length;
    shmt_status status = shmt_pool_resolve(&channel->pool, channel->socket, reference);
    return status == SHMT_CORRUPT ? mark_corrupt(self) : status;
}

/* Moves past the current record, and gives its space back to the writer. */
static inline void consume_record(ring *self, ring_view *in, uint64_t bytes) {
    advance(in, bytes);
    atomic_store(&self->mine->consumed, shmt_scramble(in->position));
    if (!self->channel.drains || !current_tag(self)) wake_peer(self, in, SHMT_SPACE);
}

/* With no buffer, the caller has made its own lease, and so hands the segment back itself. */
static shmt_status receive_reference(ring *self, char *buffer) {
    shmt_lease *lease = &self->channel.pool.incoming;
    if (buffer) {
        uint64_t *received = &self->channel.incoming.received, left = lease->length - *received;
        uint64_t bytes = shmt_min(left, shmt_step(&self->channel, left));
        memcpy(buffer + *received, lease->block->segment->payload + *received, bytes);
        *received += bytes;
        if (bytes < left) return SHMT_AGAIN;
        shmt_lease_end(lease, true);
    }
    shmt_block_drop(&lease->block);
    consume_record(self, &self->in, SHMT_SLOT);
    return SHMT_OK;
}

static shmt_status ring_begin_receiving(shmt_channel *channel) {
    ring *self = (ring *)channel;
    uint64_t tag;
    shmt_status status = next_tag(self, &tag);
    if (status != SHMT_OK) return status;
    uint64_t length =
        atomic_load_explicit(&current_record(&self->in)->message_bytes, memory_order_relaxed);
    if (length == (SHMT_REFERENCE_MARK | sizeof(shmt_reference))) return begin_reference(self, tag);
    if (!is_next(self, tag, SHMT_FIRST_RECORD) || length > channel->max_message_bytes)
        return mark_corrupt(self);
    channel->incoming.length = length;
    return SHMT_OK;
}

static shmt_status ring_receive(shmt_channel *channel, char *buffer) {
    ring *self = (ring *)channel;
    if (channel->pool.incoming.block) return receive_reference(self, buffer);
    ring_view *in = &self->in;
    uint64_t length = channel->incoming.length, *received = &channel->incoming.received;
    uint64_t pause_at = *received + shmt_step(channel, bytes_per_call(in));
    do {
        uint64_t tag;
        shmt_status status = *received >= pause_at ? SHMT_AGAIN : next_tag(self, &tag);
        if (status != SHMT_OK) return status;
        if (*received && is_next(self, tag, SHMT_FIRST_RECORD)) return SHMT_ABANDONED;

        uint64_t payload = shmt_tag_payload(tag), bytes = shmt_record_bytes(payload);
        if (!is_next(self, tag, *received ? SHMT_LATER_RECORD : SHMT_FIRST_RECORD) ||
            (!payload && length))
            return mark_corrupt(self);
        if (payload > length - *received || bytes > in->capacity - in->offset)
            return mark_corrupt(self);

        if (length >= UNCACHED_FROM_BYTES)
            shmt_copy_nontemporal(buffer + *received, current_record(in)->payload, payload);
        else if (payload)
            memcpy(buffer + *received, current_record(in)->payload, payload);
        *received += payload;
        consume_record(self, in, bytes);
    } while (*received < length);
    return SHMT_OK;
}

/* A queue's writer limits the number of unread messages, so its readers publish a count. */
static shmt_status receive_and_count(shmt_channel *channel, char *buffer) {
    ring *self = (ring *)channel;
    shmt_status status = ring_receive(channel, buffer);
    if (status == SHMT_OK) {
        atomic_store(&self->mine->taken, shmt_scramble(++self->taken));
        wake_peer(self, &self->in, SHMT_SPACE);
    }
    return status;
}

/* Waiting. */

static bool has_record(void *self) {
    __builtin_prefetch((char *)current_record(&((ring *)self)->in) + SHMT_SLOT);
    return current_tag(self);
}

static bool can_read(void *self) { return current_tag(self) || peer_status(self) != SHMT_OK; }
static bool can_write(void *self) { return has_space(self) || peer_status(self) != SHMT_OK; }

static bool ring_ready(shmt_channel *channel, unsigned interest) {
    return interest == SHMT_READABLE ? can_read(channel) : can_write(channel);
}

static bool ring_spin(shmt_channel *channel, unsigned interest) {
    ring *self = (ring *)channel;
    return interest == SHMT_READABLE ? shmt_spin(&self->in.backoff, has_record, self)
                                     : shmt_spin(&self->out.backoff, can_write, self);
}

/* The liveness futex shows a death sooner, but the kernel skips it if the process dies in
 * `munmap`. */
static void check_hang_up(ring *self) {
    struct pollfd socket = {.fd = self->channel.socket, .events = POLLRDHUP};
    if (poll(&socket, 1, 0) <= 0) return;
    /* If only the connection was cut, the peer is alive, and must learn that nobody is reading. */
    if (peer_status(self) == SHMT_OK) atomic_store(&self->mine->liveness.futex, SHMT_LIVENESS_DIED);
    atomic_store(&self->hung_up, true);
}

static bool ring_wait(shmt_channel *channel, unsigned interest, int64_t until, bool idle) {
    ring *self = (ring *)channel;
    bool reading = interest == SHMT_READABLE;
    ring_view *view = reading ? &self->in : &self->out;
    unsigned event = reading ? SHMT_DATA : SHMT_SPACE;
    shmt_condition is_ready = reading ? can_read : can_write;
    shmt_busy_poll *busy_poll = reading ? &self->busy_poll : &(shmt_busy_poll){0};

    if (is_ready(self) ||
        (!idle && shmt_busy_wait(busy_poll, &view->backoff, is_ready, self, until)))
        return true;

    bool will_sleep = shmt_now() < until;
    uint32_t seen = atomic_load(&self->theirs->wakeups[event]);
    if (will_sleep)
        atomic_store(&self->mine->requests[event].futex_request,
                     next_request(&view->futex_request));
    if (reading && reader_is_stuck(self)) mark_corrupt(self);
    if (is_ready(self)) return true;
    int error = shmt_futex_wait(&self->theirs->wakeups[event], seen, until);
    if (error == ETIMEDOUT) check_hang_up(self);
    shmt_update_busy_poll(busy_poll, error != ETIMEDOUT);
    return error != EINTR;
}

static uint32_t ring_request_wakeup(shmt_channel *channel, unsigned interests) {
    ring *self = (ring *)channel;
    ssize_t count = shmt_pool_read_socket(&channel->pool, channel->socket);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) check_hang_up(self);

    if (interests & SHMT_WRITABLE)
        atomic_store(&self->mine->requests[SHMT_SPACE].socket_request,
                     next_request(&self->out.socket_request));
    if (interests & SHMT_READABLE) {
        atomic_store(&self->mine->requests[SHMT_DATA].socket_request,
                     next_request(&self->in.socket_request));
        atomic_store(&self->armed, true);
        if (reader_is_stuck(self)) mark_corrupt(self);
    }
    return EPOLLIN;
}

static bool ring_peer_is_gone(shmt_channel *channel) {
    ring *self = (ring *)channel;
    /* If our request was wiped, the wake-up would never come. */
    if (atomic_load(&self->armed) && !atomic_load(&self->mine->requests[SHMT_DATA].socket_request))
        mark_corrupt(self);
    return peer_status(self) != SHMT_OK;
}

/* Opening and closing. */

static shmt_status ring_finish(shmt_channel *channel, bool last_try) {
    (void)last_try; /* the ring outlives this end, so there is nothing to wait for */
    ring *self = (ring *)channel;
    shmt_status status = peer_status(self);
    if (status == SHMT_OK || status == SHMT_PEER_CLOSED)
        atomic_store(&self->mine->liveness.futex,
                     channel->failed ? SHMT_LIVENESS_DIED : SHMT_LIVENESS_CLOSED);
    wake_peer(self, &self->out, SHMT_DATA);
    wake_peer(self, &self->in, SHMT_SPACE);
    /* Messages are lost if the peer died before reading them. A peer that closed chose to drop
     * them. */
    bool unread = shmt_unscramble(atomic_load(&self->theirs->consumed)) < self->committed;
    return unread && status != SHMT_PEER_CLOSED ? status : SHMT_OK;
}

static void ring_release(shmt_channel *channel) { shmt_segment_unmap(&((ring *)channel)->segment); }

#define RING_OPS(receiving_call)                                                                   \
    {                                                                                              \
        .in_memory = true,                                                                         \
        .send = ring_send,                                                                         \
        .abandon = ring_abandon,                                                                   \
        .begin_receiving = ring_begin_receiving,                                                   \
        .receive = receiving_call,                                                                 \
        .ready = ring_ready,                                                                       \
        .spin = ring_spin,                                                                         \
        .wait = ring_wait,                                                                         \
        .request_wakeup = ring_request_wakeup,                                                     \
        .peer_is_gone = ring_peer_is_gone,                                                         \
        .finish = ring_finish,                                                                     \
        .release = ring_release,                                                                   \
    }

static const shmt_channel_ops pipe_ops = RING_OPS(ring_receive),
                              reader_ops = RING_OPS(receive_and_count);

int shmt_ring_map(shmt_segment *segment, int descriptor, size_t size, unsigned side,
                  unsigned sides) {
    size_t min_size =
        sides ? shmt_header_bytes(sides) + SHMT_MIN_SHARED_BYTES : SHMT_MIN_SEGMENT_BYTES;
    if (size < min_size || side >= (sides ? sides : 2)) return EINVAL;
    return shmt_segment_map(segment, descriptor, size, shmt_header_bytes(side));
}

static ring *new_ring(shmt_segment *segment, unsigned mine, unsigned theirs) {
    ring *self = aligned_alloc(alignof(ring), sizeof *self);
    if (!self) return NULL;
    shmt_side *sides = ((shmt_ring_header *)segment->base)->sides;
    *self = (ring){.segment = *segment, .mine = &sides[mine], .theirs = &sides[theirs]};
    segment->base = NULL;
    return self;
}

shmt_channel *shmt_ring_open(shmt_segment *segment, int socket, uint64_t max_message_bytes) {
    unsigned side = segment->liveness == &((shmt_ring_header *)segment->base)->sides[1].liveness;
    ring *self = new_ring(segment, side, !side);
    if (!self) return NULL;
    char *rings = self->segment.base + SHMT_HEADER_BYTES;
    uint64_t capacity = self->in.capacity = self->out.capacity =
        shmt_ring_capacity(self->segment.size);
    self->out.memory = rings + side * capacity;
    self->in.memory = rings + !side * capacity;
    shmt_channel_init(&self->channel, &pipe_ops, socket, max_message_bytes);
    return &self->channel;
}

shmt_channel *shmt_ring_open_reader(shmt_segment *segment, unsigned side, unsigned sides,
                                    int64_t max_busy_poll, int socket, uint64_t max_message_bytes) {
    ring *self = new_ring(segment, side, 0);
    if (!self) return NULL;
    /* `out` has a capacity of zero, so a send would never find free space. */
    self->in.memory = self->segment.base + shmt_header_bytes(sides);
    self->in.capacity = shmt_shared_capacity(self->segment.size, sides);
    self->busy_poll.max_time = max_busy_poll;
    shmt_channel_init(&self->channel, &reader_ops, socket, max_message_bytes);
    return &self->channel;
}
