/* Messages that stay in place: the receiver's side of a pipe's pool of segments.
 *
 * The sender creates each segment, and passes its descriptor over the pipe's socket, with one byte:
 * its index plus one. It then writes a message into the segment, and sends only a reference through
 * the ring. The receiver hands the segment back by storing the reference's ticket in its header.
 * Any change to these layouts needs a new protocol version.
 */
#ifndef SHMT_POOL_H
#define SHMT_POOL_H

#include <stdatomic.h>

#include "shmtransport.h"

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define SHMT_POOL_SEGMENTS 8
/* A reference is a message of one record, with these bits set in its length. */
#define SHMT_REFERENCE_MARK (UINT64_C(0xc3) << 56)

typedef struct {
    uint64_t nonce[4];
    /* The last ticket that was handed back, or its complement if the segment must not be reused. */
    _Atomic uint64_t released;
    _Alignas(128) char payload[];
} shmt_pool_segment;

typedef struct {
    uint64_t index, ticket, length;
    uint64_t checksum; /* the ticket, the length and the first word of the nonce, added up */
} shmt_reference;

/* A mapping of a pool's segment, which lasts until its last holder drops it. */
typedef struct {
    shmt_pool_segment *segment;
    size_t size;
    atomic_uint holders;
} shmt_block;

/* A hold on a block, for one message. */
typedef struct {
    shmt_block *block;
    uint64_t ticket, length;
} shmt_lease;

typedef struct {
    shmt_lease incoming; /* it has a block from the peek of such a message until its receive */
    shmt_block *blocks[SHMT_POOL_SEGMENTS];
    bool sealed; /* the segments have to be sealed memfds */
} shmt_pool;

/* Returns a hint for mapping this size: a free address at which huge pages fit, or NULL. */
void *shmt_aligned_hint(size_t size);
/* Maps a segment, with one holder. Returns NULL and sets errno, to EPROTO if it could fault. */
shmt_block *shmt_block_map(int descriptor, bool sealed);
/* Gives up one hold, if the block is not NULL, and clears the pointer. */
void shmt_block_drop(shmt_block **);
/* Hands the segment back to the sender, and drops the block. */
void shmt_lease_end(shmt_lease *, bool reusable);

/* Passes a segment to the peer. Returns whether it did, and otherwise sets errno. */
bool shmt_pool_pass(int socket, unsigned char index, int descriptor);
/* Reads wake-ups from the socket, and at most one segment. Returns what `recv` does. */
ssize_t shmt_pool_read_socket(shmt_pool *, int socket);
/* Validates a reference, and sets `incoming`. After SHMT_SYSTEM_ERROR, it may be called again. */
shmt_status shmt_pool_resolve(shmt_pool *, int socket, shmt_reference);
/* Drops every block. Leases that were taken from `incoming` stay valid. */
void shmt_pool_clear(shmt_pool *);

#endif
