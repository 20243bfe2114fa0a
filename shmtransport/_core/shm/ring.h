/* A channel over shared memory: either end of a pipe, or a reader's end of a queue. ring.c explains
 * how a ring works. */
#ifndef SHMT_RING_H
#define SHMT_RING_H

#include "../channel.h"
#include "segment.h"

/* Maps a segment as number `side` of its `sides`. For a pipe, `sides` is 0. Returns 0 or an
 * errno. */
int shmt_ring_map(shmt_segment *, int descriptor, size_t size, unsigned side, unsigned sides);
/* Opens one end of a pipe, once both ends have mapped the segment. The channel takes over the
 * segment and the socket. Returns NULL, and takes neither, if memory is short. */
shmt_channel *shmt_ring_open(shmt_segment *, int socket, uint64_t max_message_bytes);
/* Likewise opens a reader's end of a queue, whose writer is in fanout.h. The reader busy-polls
 * through gaps of up to `max_busy_poll` nanoseconds. */
shmt_channel *shmt_ring_open_reader(shmt_segment *, unsigned side, unsigned sides,
                                    int64_t max_busy_poll, int socket, uint64_t max_message_bytes);

/* Sends a reference to a message in the pool, as `shmt_send` sends a message. */
shmt_status shmt_ring_send_reference(shmt_channel *, const shmt_reference *);
/* Returns SHMT_AGAIN while more is unread than that many references. A wait for SHMT_WRITABLE then
 * waits for this. */
shmt_status shmt_ring_await_reader(shmt_channel *, uint64_t max_unread);

#endif
