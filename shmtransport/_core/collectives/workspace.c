/* The workspace's barrier, and how a failure reaches every rank.
 *
 * STEPS
 *
 * A collective is a series of steps, which all ranks take together. Each rank owns two staging
 * buffers in shared memory, and fills them alternately. In a step it fills one, publishes it by
 * storing its sequence number, and waits for the other ranks' sequence numbers.
 *
 *                          step n           step n + 1       step n + 2
 *     staging 0:  owner fills | all ranks read | owner fills    | all ranks read
 *     staging 1:              | owner fills    | all ranks read | owner fills
 *                             ^ a barrier: publish, and wait for the others
 *
 * A rank may use the others' buffers until it publishes again. Nobody can refill those before then,
 * because that would mean passing a step that this rank has not reached. So one barrier per step is
 * enough, and a message of any size fits by taking more steps. Sequence numbers are stored and
 * loaded with sequential consistency, which also orders the payload.
 *
 * The first step of a collective also carries a description of the call. Every rank compares all of
 * them before it changes any of its caller's buffers (call_check.c). reduce.c and exchange.c decide
 * what the payload is.
 *
 * WAKE-UPS
 *
 * A waiting rank spins, yields, and then sleeps on one futex that all ranks share. It first stores
 * the step that it sleeps in, so that the last rank to arrive makes a system call only if needed.
 *
 * FAILURE
 *
 * The workspace fails for good when a rank closes, dies, is interrupted or is late, or when its
 * memory is corrupt. A rank that notices stores the cause and the blamed rank in its own side, and
 * wakes the others. They adopt that report, so that their errors name the original cause. A death
 * shows in the rank's liveness futex, which a sleeper checks every SHMT_CHECK_INTERVAL.
 */
#include <errno.h>
#include <stdlib.h>

#include "steps.h"

#define FIRST_STEP 2                /* so that each staging buffer's first sequence number is 1 */
#define LONG_WORK_BYTES (64 * 1024) /* a larger copy is worth releasing the GIL for */

static uint64_t encode(shmt_failure failure) {
    return (uint64_t)failure.cause << 32 | (uint64_t)failure.blamed << 16 | failure.reporter;
}

static shmt_failure decode(uint64_t word) {
    return (shmt_failure){word >> 32 & 0xff, word >> 16 & 0xffff, word & 0xffff};
}

shmt_failure shmt_get_failure(shmt_workspace *self) { return decode(atomic_load(&self->failure)); }

static bool has_failed(shmt_workspace *self) {
    return atomic_load_explicit(&self->failure, memory_order_relaxed);
}

static void wake_all(shmt_workspace *self) {
    shmt_futex_wake(shmt_group_futex(self->ranks[0].side));
}

/* Only the first failure counts. */
static void publish_failure(shmt_workspace *self, shmt_failure failure) {
    uint64_t none = 0;
    if (!atomic_compare_exchange_strong(&self->failure, &none, encode(failure))) return;
    atomic_store(shmt_failure_word(self->ranks[self->rank].side), shmt_scramble(encode(failure)));
    wake_all(self);
}

void shmt_fail(shmt_workspace *self, shmt_cause cause, unsigned blamed) {
    publish_failure(self, (shmt_failure){cause, blamed, self->rank});
}

/* Returns the failure that a rank reports or shows, if any. Its report counts before its exit, so
 * that a rank which left because of another is not blamed. */
static shmt_failure read_failure(shmt_workspace *self, unsigned rank) {
    shmt_side *side = self->ranks[rank].side;
    /* Load this first: a rank stores its report before it exits, so we cannot miss the report. */
    shmt_status liveness = shmt_liveness_status(&side->liveness);
    uint64_t stored = atomic_load(shmt_failure_word(side));
    if (!stored && liveness == SHMT_OK) return (shmt_failure){0};
    if (!stored && liveness == SHMT_PEER_DIED)
        return (shmt_failure){SHMT_RANK_DIED, rank, self->rank};
    shmt_failure theirs = decode(shmt_unscramble(stored));
    bool valid = theirs.cause && theirs.cause < SHMT_CAUSES && theirs.blamed < self->size &&
                 theirs.reporter < self->size && shmt_scramble(encode(theirs)) == stored;
    return valid ? theirs : (shmt_failure){SHMT_RANK_CORRUPT, rank, self->rank};
}

/* Picks the likeliest original cause. A failure that another rank reported came before any that we
 * find ourselves, and a rank that merely closed is blamed last. */
static shmt_failure find_failure(shmt_workspace *self) {
    shmt_failure found = {0};
    for (unsigned rank = 0; rank < self->size; rank++) {
        if (rank == self->rank) continue;
        shmt_failure theirs = read_failure(self, rank);
        if (theirs.cause && theirs.reporter != self->rank && theirs.cause != SHMT_RANK_CLOSED)
            return theirs;
        if (theirs.cause && (!found.cause || theirs.reporter != theirs.blamed)) found = theirs;
    }
    return found;
}

void shmt_workspace_leave(shmt_workspace *self, shmt_cause cause) {
    if (shmt_segment_is_inherited(&self->segment)) return;
    shmt_failure earlier = find_failure(self);
    publish_failure(self, earlier.cause ? earlier : (shmt_failure){cause, self->rank, self->rank});
}

static _Atomic uint64_t *sequence_of(shmt_workspace *self, unsigned rank) {
    return &((shmt_staging *)shmt_current_staging(self, rank))->sequence;
}

static bool all_have_arrived(shmt_workspace *self) {
    uint64_t sequence = shmt_scramble(self->step / 2);
    while (
        self->arrived < self->size &&
        (self->arrived == self->rank || atomic_load(sequence_of(self, self->arrived)) == sequence))
        self->arrived++;
    return self->arrived == self->size;
}

static bool arrived_or_failed(void *context) {
    return all_have_arrived(context) || has_failed(context);
}

/* Another rank's sequence number can only equal ours or be one behind. Any other value is corrupt,
 * and we would wait for it for ever. */
static shmt_failure find_corrupt_sequence(shmt_workspace *self) {
    for (unsigned rank = 0; rank < self->size; rank++) {
        uint64_t behind = self->step / 2 - shmt_unscramble(atomic_load(sequence_of(self, rank)));
        if (behind > (rank != self->rank))
            return (shmt_failure){SHMT_RANK_CORRUPT, rank, self->rank};
    }
    return (shmt_failure){0};
}

bool shmt_is_late(shmt_workspace *self, unsigned rank) {
    return atomic_load(sequence_of(self, rank)) != shmt_scramble(self->step / 2) &&
           !atomic_load(shmt_failure_word(self->ranks[rank].side));
}

static void mark_late_ranks(shmt_workspace *self) {
    for (unsigned rank = 0; rank < self->size; rank++)
        self->ranks[rank].late = shmt_is_late(self, rank);
}

static void before_blocking(shmt_workspace *self) {
    if (self->next_check) return;
    self->options.before_blocking(self->options.caller);
    self->next_check = shmt_now() + SHMT_CHECK_INTERVAL;
}

void shmt_expect_work(shmt_workspace *self, size_t bytes) {
    if (bytes > LONG_WORK_BYTES) before_blocking(self);
}

bool shmt_may_continue(shmt_workspace *self) {
    if (self->next_check && shmt_now() >= self->next_check) {
        bool interrupted = self->options.is_interrupted(self->options.caller);
        if (shmt_segment_is_inherited(&self->segment)) return false; /* a signal handler forked */
        if (interrupted) shmt_workspace_leave(self, SHMT_RANK_ABORTED);
        self->next_check = shmt_now() + SHMT_CHECK_INTERVAL;
    }
    return !has_failed(self);
}

static void sleep_once(shmt_workspace *self, int64_t until) {
    _Atomic uint32_t *futex = shmt_group_futex(self->ranks[0].side);
    uint32_t seen = atomic_load(futex);
    atomic_store(shmt_sleep_step_word(self->ranks[self->rank].side), (uint32_t)self->step);
    if (arrived_or_failed(self) || find_failure(self).cause) return;
    /* After a signal, make the next check for an interruption due at once. */
    if (shmt_futex_wait(futex, seen, until) == EINTR) self->next_check = 1;
}

static bool wait_for_all(shmt_workspace *self) {
    before_blocking(self);
    int64_t timeout = self->timeout;
    int64_t deadline = timeout < 0 ? INT64_MAX : shmt_now() + timeout;
    if (shmt_busy_wait(&self->busy_poll, &self->backoff, arrived_or_failed, self, deadline))
        return !has_failed(self);
    while (shmt_may_continue(self)) {
        /* Look for a failure before looking at the arrivals. A rank can finish the call and close
         * only after all have arrived, so its close is then not mistaken for a failure. */
        shmt_failure failure = find_failure(self);
        bool timed_out = shmt_now() >= deadline;
        if (all_have_arrived(self)) {
            shmt_update_busy_poll(&self->busy_poll, true);
            return true;
        }
        if (!failure.cause) failure = find_corrupt_sequence(self);
        if (!failure.cause && timed_out)
            failure = (shmt_failure){SHMT_RANK_LATE, self->arrived, self->rank};
        if (failure.cause == SHMT_RANK_LATE) mark_late_ranks(self);
        if (failure.cause)
            publish_failure(self, failure);
        else
            sleep_once(self, deadline < self->next_check ? deadline : self->next_check);
    }
    return false;
}

static void wake_sleepers(shmt_workspace *self) {
    for (unsigned rank = 0; rank < self->size; rank++) {
        if (atomic_load(shmt_sleep_step_word(self->ranks[rank].side)) == (uint32_t)self->step) {
            wake_all(self);
            return;
        }
    }
}

shmt_outcome shmt_next_step(shmt_workspace *self) {
    self->step++;
    self->arrived = 0;
    atomic_store(sequence_of(self, self->rank), shmt_scramble(self->step / 2));
    /* The last rank to publish is sure to see all the sequence numbers, so it wakes the rest. */
    if (all_have_arrived(self))
        wake_sleepers(self);
    else if (!shmt_spin(&self->backoff, arrived_or_failed, self) && !wait_for_all(self))
        return SHMT_FAILED;
    return shmt_may_continue(self) ? SHMT_DONE : SHMT_FAILED;
}

bool shmt_begin_call(shmt_workspace *self) {
    self->next_check = 0;
    /* A rank that has left will never join this call. */
    shmt_failure failure = find_failure(self);
    if (failure.cause) publish_failure(self, failure);
    return !has_failed(self);
}

static bool all_are_calling(void *context) {
    shmt_workspace *self = context;
    uint64_t step = self->step + 1;
    for (unsigned rank = 0; rank < self->size; rank++) {
        shmt_staging *staging = (shmt_staging *)shmt_staging_at(self, rank, step);
        if (atomic_load(shmt_next_call_word(self->ranks[rank].side)) != step &&
            atomic_load(&staging->sequence) != shmt_scramble(step / 2))
            return false;
    }
    return true;
}

bool shmt_await_callers(shmt_workspace *self, int64_t timeout) {
    atomic_store(shmt_next_call_word(self->ranks[self->rank].side), self->step + 1);
    if (all_are_calling(self)) return true;
    self->options.before_blocking(self->options.caller);
    shmt_busy_poll busy_poll = {.max_time = self->options.max_busy_poll ? timeout : 0,
                                .worthwhile = true};
    return shmt_busy_wait(&busy_poll, &self->backoff, all_are_calling, self, shmt_now() + timeout);
}

static size_t staging_bytes_for(const shmt_segment *segment, unsigned sides, unsigned size) {
    size_t bytes = shmt_shared_capacity(segment->size, sides) / size / 2;
    size_t aligned = bytes / SHMT_LINE_PAIR * SHMT_LINE_PAIR;
    return aligned >= shmt_min_staging_bytes(size) ? aligned : bytes / SHMT_LINE * SHMT_LINE;
}

shmt_workspace *shmt_workspace_open(shmt_segment *segment, unsigned sides,
                                    const unsigned *rank_sides, unsigned size, unsigned my_rank,
                                    const shmt_workspace_options *options) {
    size_t staging_bytes = staging_bytes_for(segment, sides, size);
    if (staging_bytes < shmt_min_staging_bytes(size)) {
        errno = ENOSPC;
        return NULL;
    }
    size_t call_bytes = sizeof(shmt_call) + shmt_details_bytes(SHMT_EXCHANGE, size);
    shmt_workspace *self = calloc(1, sizeof *self + size * (sizeof(shmt_rank) + call_bytes));
    if (!self) return NULL;
    *self = (shmt_workspace){.segment = *segment,
                             .options = *options,
                             .ranks = (shmt_rank *)(self + 1),
                             .size = size,
                             .rank = my_rank,
                             .staging_bytes = staging_bytes,
                             .timeout = -1,
                             .step = FIRST_STEP - 1,
                             .busy_poll.max_time = options->max_busy_poll,
                             .pool.threads = options->threads};
    for (unsigned rank = 0; rank < size; rank++)
        self->ranks[rank] = (shmt_rank){
            .side = &((shmt_ring_header *)segment->base)->sides[rank_sides[rank]],
            .staging = segment->base + shmt_header_bytes(sides) + rank * 2 * staging_bytes,
            .call = (shmt_call *)((char *)(self->ranks + size) + rank * call_bytes)};
    segment->base = NULL;
    return self;
}

void shmt_workspace_destroy(shmt_workspace *self) {
    if (!shmt_segment_is_inherited(&self->segment)) shmt_pool_stop(&self->pool);
    shmt_segment_unmap(&self->segment);
    free(self);
}
