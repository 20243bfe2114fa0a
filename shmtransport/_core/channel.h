/* The state that every kind of channel shares, and the operations that each kind implements.
 *
 * There are three kinds: shm/ring.c, shm/fanout.c and socket/stream.c. Each embeds a `shmt_channel`
 * as its first field. The rules for threads are in shmtransport.h.
 */
#ifndef SHMT_CHANNEL_H
#define SHMT_CHANNEL_H

#include <stdatomic.h>

#include "pool.h"
#include "shmtransport.h"

/* A call returns SHMT_AGAIN after about this many bytes, so that its caller can check deadlines and
 * signals during a large message. */
#define SHMT_BYTES_PER_CALL (UINT64_C(8) << 20)

/* What one kind of channel implements. A kind that only sends leaves the receiving calls NULL. */
typedef struct {
    /* True if `ready` sees all of the state, and the socket carries only wake-ups. */
    bool in_memory;
    /* As in `shmt_api`. `length` is the sum of the parts, and is within the limit. */
    shmt_status (*send)(shmt_channel *, const shmt_part *parts, uint64_t length);
    void (*abandon)(shmt_channel *);
    /* Reads the next message's length into `incoming`. */
    shmt_status (*begin_receiving)(shmt_channel *);
    /* Copies payload to `buffer` from `incoming.received` on, and advances that count. */
    shmt_status (*receive)(shmt_channel *, char *buffer);
    /* Returns whether such a call could make progress, from state that epoll cannot see. */
    bool (*ready)(shmt_channel *, unsigned interest);
    /* Busy-waits for a few microseconds, without a system call, and returns `ready`. */
    bool (*spin)(shmt_channel *, unsigned interest);
    /* Blocks until such a call may make progress, or until the time `until`. Returns false if a
     * signal interrupted it. With `idle`, it sleeps without yielding first. */
    bool (*wait)(shmt_channel *, unsigned interest, int64_t until, bool idle);
    /* Asks for an event on the socket for these interests. Returns the epoll events to wait for. */
    uint32_t (*request_wakeup)(shmt_channel *, unsigned interests);
    /* Returns whether the peer is gone, even if the socket is still open. Any thread may call
     * it. */
    bool (*peer_is_gone)(shmt_channel *);
    shmt_status (*finish)(shmt_channel *, bool last_try);
    /* Frees what this kind owns. `shmt_destroy` closes the descriptors and frees the channel. */
    void (*release)(shmt_channel *);
} shmt_channel_ops;

struct shmt_channel {
    const shmt_channel_ops *ops;
    int socket;
    uint64_t max_message_bytes;
    bool forked;         /* this is a forked child, and the channel is its parent's */
    bool failed;         /* `finish` still delivers, but the peer then sees a death */
    uint64_t bytes_out;  /* counts unfinished messages too, so it shows whether the peer reads */
    uint64_t step_bytes; /* if set, a call moves about this much at most, whatever the ring holds */

    /* Lets a sender check for signals before a message can no longer be abandoned. If this is not
     * SHMT_COMMIT_NOW, `send` stops before its last write, sets SHMT_COMMIT_READY and returns
     * SHMT_AGAIN. */
    enum { SHMT_COMMIT_NOW, SHMT_COMMIT_LATER, SHMT_COMMIT_READY } commit;

    /* The receiver always reads on until nothing is left, so a sender that waits for space is woken
     * only then. Woken sooner, it would take the receiver's CPU to send one message at a time. */
    bool drains;

    struct {
        bool begun; /* `length` has been read, and the payload has not all been received */
        uint64_t length, received;
        /* Once set, every receive returns this, because the caller drops its partial message. */
        shmt_status final_status;
    } incoming;
    shmt_pool pool; /* the peer's segments; only a pipe's ring has any */

    /* `shmt_descriptor` returns `epoll_fd`, an epoll set of the socket and `wakeup_fd`. That
     * eventfd signals what the socket cannot, such as a message that is already in memory. */
    int epoll_fd, wakeup_fd;
    uint32_t polled_events; /* the socket's events in that set */
    bool wakeup_set;        /* `wakeup_fd` is readable */

    shmt_channel *previous, *next; /* links in the list of registry.c */
    bool watched;                  /* the watcher thread checks this channel's peer */
};

/* Returns how many bytes one call may move, given the usual amount for this kind of channel. */
static inline uint64_t shmt_step(const shmt_channel *channel, uint64_t usual) {
    return channel->step_bytes ? channel->step_bytes : usual;
}

/* The table that `_native.API_ADDRESS` points to. */
extern const shmt_api shmt_api_table;

/* Initialises and registers a channel, which takes over the socket. The channel must be the zeroed
 * start of a block from malloc, because `shmt_destroy` frees it. */
void shmt_channel_init(shmt_channel *, const shmt_channel_ops *, int socket,
                       uint64_t max_message_bytes);
/* Makes the descriptor readable until the next `shmt_arm`. */
void shmt_set_readable(shmt_channel *);
/* Returns whether `ops->ready` holds for any of the interests. */
bool shmt_is_ready(shmt_channel *, unsigned interests);

/* The entries of `shmt_api`. shmtransport.h describes each. */
shmt_status shmt_send(shmt_channel *, const shmt_part *parts, size_t count);
void shmt_abandon(shmt_channel *);
shmt_status shmt_peek(shmt_channel *, uint64_t *length);
shmt_status shmt_receive(shmt_channel *, void *buffer);
int shmt_descriptor(shmt_channel *);
shmt_status shmt_arm(shmt_channel *, unsigned interests);
shmt_status shmt_finish(shmt_channel *, bool last_try);
void shmt_destroy(shmt_channel *);

#endif
