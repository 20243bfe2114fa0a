/* Collectives through a fixed piece of shared memory, the workspace. workspace.c explains how it
 * works.
 *
 * A rank here is an index among the processes that share this workspace. Every rank must make the
 * same collective calls in the same order, from one thread at a time. Those calls block.
 */
#ifndef SHMT_WORKSPACE_H
#define SHMT_WORKSPACE_H

#include "../shm/segment.h"
#include "../wait.h"
#include "kernels.h"
#include "thread_pool.h"
#include "workspace_layout.h"

typedef enum {
    SHMT_DONE,
    SHMT_MISMATCH, /* the ranks made different calls (see `shmt_call_of`); no buffer has changed */
    SHMT_FAILED,   /* the workspace is unusable from now on; `shmt_get_failure` says why */
    SHMT_NO_MEMORY /* the call has not begun */
} shmt_outcome;

/* Why a workspace failed. The values are stored in shared memory. */
typedef enum {
    SHMT_NO_CAUSE,
    SHMT_RANK_CLOSED,
    SHMT_RANK_DIED,
    SHMT_RANK_ABORTED, /* it was interrupted, or it failed */
    SHMT_RANK_LATE,    /* another rank timed out waiting for it */
    SHMT_RANK_CORRUPT, /* something overwrote its part of the workspace */
    SHMT_CAUSES
} shmt_cause;

typedef struct {
    shmt_cause cause;
    unsigned blamed, reporter; /* the rank that caused the failure, and the first to notice it */
} shmt_failure;

typedef struct {
    int64_t max_busy_poll; /* nanoseconds */
    unsigned threads;      /* for large copies, including the caller's */
    size_t sliced_from;    /* the size from which each rank reduces only its own slice */

    /* The binding uses these hooks to release the GIL and to run signal handlers. */
    void *caller;
    void (*before_blocking)(void *caller); /* once, before a call's first wait or large copy */
    bool (*is_interrupted)(void *caller);  /* after that, every SHMT_CHECK_INTERVAL */
} shmt_workspace_options;

typedef struct {
    char *data;
    size_t length;
} shmt_span;

/* What this process knows about one rank. */
typedef struct {
    shmt_side *side;
    char *staging;   /* its two staging buffers */
    shmt_call *call; /* a private copy of its call, with the details after it */
    bool late;       /* it had not arrived when this rank timed out */
} shmt_rank;

typedef struct {
    shmt_segment segment;
    shmt_workspace_options options;
    shmt_rank *ranks;
    unsigned size, rank;  /* the number of ranks, and this one */
    size_t staging_bytes; /* the size of each staging buffer */
    /* The limit on each wait. It starts negative, which means none. Any thread may set it. */
    _Atomic int64_t timeout;

    uint64_t step;            /* the last step that this rank published */
    unsigned arrived;         /* the ranks below this one are known to have published it too */
    _Atomic uint64_t failure; /* an encoded `shmt_failure`, or 0 */
    shmt_backoff backoff;
    shmt_busy_poll busy_poll;
    int64_t next_check; /* when to call `is_interrupted`; 0 until `before_blocking` */

    shmt_thread_pool pool;
    _Atomic uint64_t bytes_moved; /* into the workspace and out of it */
} shmt_workspace;

/* Opens a workspace of `size` ranks, and takes over the segment. `rank_sides` has the side of each
 * rank. Returns NULL on failure, with errno set to ENOSPC if the segment is too small. */
shmt_workspace *shmt_workspace_open(shmt_segment *, unsigned sides, const unsigned *rank_sides,
                                    unsigned size, unsigned my_rank,
                                    const shmt_workspace_options *);
/* Makes the workspace fail on all ranks, with this one blamed. An earlier failure takes precedence,
 * even one that only other ranks have seen. Any thread may call it. */
void shmt_workspace_leave(shmt_workspace *, shmt_cause);
/* Returns the first failure that this rank knows of. Its cause is SHMT_NO_CAUSE if there is
 * none. */
shmt_failure shmt_get_failure(shmt_workspace *);
/* Returns whether the running call is waiting for that rank. */
bool shmt_is_late(shmt_workspace *, unsigned rank);
/* Says that this rank is about to make a call, and returns whether all the others have said so too,
 * or have begun it. It yields for up to `timeout`, but never sleeps. */
bool shmt_await_callers(shmt_workspace *, int64_t timeout);
/* Frees the workspace; no call may be running. Unless `shmt_workspace_leave` came first, the other
 * ranks see a death. */
void shmt_workspace_destroy(shmt_workspace *);

/* Reduces the ranks' buffers in place, on `root` or on SHMT_ALL_RANKS. The operation must have a
 * kernel for the dtype, and the length must be a whole number of items. */
shmt_outcome shmt_reduce(shmt_workspace *, shmt_span buffer, shmt_op, shmt_dtype, int root);
/* Gives rank i the reduction of every rank's `inputs[i]`. The output may start where an input does,
 * and must not otherwise overlap one. */
shmt_outcome shmt_reduce_scatter(shmt_workspace *, shmt_span output, const shmt_span *inputs,
                                 shmt_op, shmt_dtype);
/* Sends `sends[i]` to rank i, and fills `receives[i]` from rank i, like MPI_Alltoallv. Sends may
 * overlap receives. `label` names the collective, and must be the same on all ranks. */
shmt_outcome shmt_exchange(shmt_workspace *, const char *label, const shmt_span *sends,
                           const shmt_span *receives);

/* Returns the private copy of a rank's latest call. */
static inline shmt_call *shmt_call_of(shmt_workspace *self, unsigned rank) {
    return self->ranks[rank].call;
}

/* Returns the details that follow a call. workspace_layout.h gives their form for each kind. */
static inline void *shmt_details_of(shmt_call *call) { return call + 1; }

#endif
