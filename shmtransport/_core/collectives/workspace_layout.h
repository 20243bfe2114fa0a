/* The layout of a workspace's segment. Any change here needs a new protocol version.
 *
 *     workspace:       | header | rank 0: staging 0, staging 1 | rank 1: staging 0, ... |
 *     staging buffer:  | sequence number | call | the call's details | payload |
 *
 * The header is a queue's (ring_layout.h), with a side for each process. The call and its details
 * are written only in a call's first step. No size is stored: each rank computes the sizes from
 * that of its own mapping.
 *
 * Only its owner writes to a staging buffer, except in a sliced reduction. There the payload is a
 * chunk for each other rank, which overwrites that chunk with its result.
 */
#ifndef SHMT_WORKSPACE_LAYOUT_H
#define SHMT_WORKSPACE_LAYOUT_H

#include "../shm/ring_layout.h"

#define SHMT_LINE 64 /* a cache line */
#define SHMT_LABEL_BYTES 64
#define SHMT_MAX_RANKS 1024 /* a call keeps arrays of this length on its stack */
#define SHMT_ALL_RANKS (-1) /* as a root: every rank gets the result */

/* The kinds of call. */
enum { SHMT_REDUCE_WHOLE = 1, SHMT_REDUCE_SLICED, SHMT_REDUCE_SCATTER, SHMT_EXCHANGE };

typedef struct {
    uint8_t kind, op, dtype, unused;
    int32_t root;
    uint64_t bytes;    /* of the buffer; in a reduce_scatter, of the output */
    uint64_t checksum; /* covers the details too; it tells a mismatch from corruption */
} shmt_call;

/* The start of a staging buffer. */
typedef struct {
    _Atomic uint64_t sequence; /* how many times the buffer has been filled, scrambled */
    shmt_call call;
} shmt_staging;

/* The details of an exchange. Those of a reduce_scatter are the length of each input, as a
 * uint64_t, and other calls have none. */
typedef struct {
    char label[SHMT_LABEL_BYTES];
    struct {
        uint64_t sent, received; /* bytes sent to that rank, and expected from it */
        uint64_t start;          /* where that rank's bytes start in the sender's stream */
    } peers[];                   /* indexed by rank */
} shmt_exchange_details;

/* Returns the size of the details for a kind of call. */
static inline size_t shmt_details_bytes(unsigned kind, unsigned ranks) {
    if (kind == SHMT_EXCHANGE) return SHMT_LABEL_BYTES + 3 * sizeof(uint64_t) * ranks;
    return kind == SHMT_REDUCE_SCATTER ? sizeof(uint64_t) * ranks : 0;
}

/* Rounds up to a multiple of the cache line. */
static inline size_t shmt_whole_lines(size_t bytes) {
    return (bytes + SHMT_LINE - 1) / SHMT_LINE * SHMT_LINE;
}

/* Returns where the payload starts in a staging buffer. */
static inline size_t shmt_payload_offset(unsigned kind, unsigned ranks) {
    return shmt_whole_lines(sizeof(shmt_staging) + shmt_details_bytes(kind, ranks));
}

/* Returns the minimum size of a staging buffer. An exchange has the longest details, so this also
 * leaves a reduction space for one item of the largest dtype per rank. */
static inline size_t shmt_min_staging_bytes(unsigned ranks) {
    return shmt_payload_offset(SHMT_EXCHANGE, ranks) + SHMT_LINE;
}

/* A workspace has no rings, so it reuses these fields of a side. */

/* Holds 0, or why the rank stopped, scrambled: cause : 8 | blamed rank : 16 | reporter : 16 */
static inline _Atomic uint64_t *shmt_failure_word(shmt_side *side) { return &side->produced; }

/* Holds the first step of the call that the rank is about to make. It is only a hint. */
static inline _Atomic uint64_t *shmt_next_call_word(shmt_side *side) { return &side->consumed; }

/* Holds the step in which the rank last went to sleep. */
static inline _Atomic uint32_t *shmt_sleep_step_word(shmt_side *side) {
    return &side->requests[SHMT_DATA].futex_request;
}

/* All ranks sleep on this futex in rank 0's side, and any rank may wake it. Its value has no
 * meaning. */
static inline _Atomic uint32_t *shmt_group_futex(shmt_side *side) {
    return &side->wakeups[SHMT_DATA];
}

#endif
