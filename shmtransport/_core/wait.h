/* Waiting for another process: spin briefly, then yield, then sleep on a futex.
 *
 * Spinning has the lowest latency, but only delays a peer that needs this CPU. Yielding lets that
 * peer run. Sleeping frees the CPU, but costs both ends a system call. A `shmt_backoff` records
 * which stages have been failing, so that they are skipped.
 *
 * Times are nanoseconds, and `until` is a time on the clock of `shmt_now`.
 */
#ifndef SHMT_WAIT_H
#define SHMT_WAIT_H

#include <stdatomic.h>
#include <time.h>

#include "shmtransport.h"

#define SHMT_MICROSECOND INT64_C(1000)
#define SHMT_MILLISECOND (1000 * SHMT_MICROSECOND)
#define SHMT_SECOND (1000 * SHMT_MILLISECOND)

/* No wait for a peer sleeps longer, so a waiter checks this often for a death, a signal or a
 * close. That would also hide a lost wake-up, so tests/wakeups builds with a far longer one. */
#ifndef SHMT_CHECK_INTERVAL
#define SHMT_CHECK_INTERVAL (25 * SHMT_MILLISECOND)
#endif
#define SHMT_SPIN_TIME (5 * SHMT_MICROSECOND)
#define SHMT_MAX_SKIPPED_SPINS 127 /* used as a mask, so one less than a power of two */

/* Returns the time on CLOCK_MONOTONIC. */
int64_t shmt_now(void);

/* Converts a duration that is not negative. */
static inline struct timespec shmt_timespec(int64_t duration) {
    return (struct timespec){duration / SHMT_SECOND, duration % SHMT_SECOND};
}

/* Tells the processor that this is a spin loop. */
static inline void shmt_cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Spins for about SHMT_SPIN_TIME, and returns whether the condition came true. After failures it
 * skips exponentially more calls. It is inline so that the condition is inlined too: this loop sets
 * the latency of a small message. */
static inline bool shmt_spin(shmt_backoff *backoff, shmt_condition condition, void *context) {
    if (backoff->spins_to_skip) {
        backoff->spins_to_skip--;
        return false;
    }
    for (int64_t now = 0, until = 0; now <= until;) {
        for (int attempt = 0; attempt < 64; attempt++) {
            if (condition(context)) {
                backoff->spin_penalty = 0;
                return true;
            }
            shmt_cpu_relax();
        }
        now = shmt_now();
        if (!until) until = now + SHMT_SPIN_TIME;
    }
    backoff->spins_to_skip = backoff->spin_penalty;
    backoff->spin_penalty = (2 * backoff->spin_penalty + 1) & SHMT_MAX_SKIPPED_SPINS;
    return false;
}

/* Yields the CPU until the condition holds, for at most 200 us, and returns whether it does. */
bool shmt_yield(shmt_backoff *, shmt_condition condition, void *context, int64_t until);

/* Adaptive busy polling. A waiter yields for up to `max_time` if its last wait was shorter than
 * that, which saves both ends a wake-up during steady traffic. Otherwise, after a few long waits in
 * a row, it does not yield at all until a wait is short again. Initialise the rest with zeros. */
typedef struct {
    int64_t max_time, began;
    unsigned long_waits;
    bool worthwhile;
} shmt_busy_poll;

/* Like `shmt_yield`, but for as long as has lately been worthwhile. If it returns false, sleep, and
 * then call `shmt_update_busy_poll`. */
bool shmt_busy_wait(shmt_busy_poll *, shmt_backoff *, shmt_condition condition, void *context,
                    int64_t until);
/* Decides from the wait that has just ended whether the next one busy-polls. */
void shmt_update_busy_poll(shmt_busy_poll *, bool woken);

/* Sleeps if the futex still holds `seen`. Returns 0 after a wake-up, or ETIMEDOUT, EINTR or
 * EAGAIN. */
int shmt_futex_wait(_Atomic uint32_t *futex, uint32_t seen, int64_t until);
/* Increments the futex, so that a thread about to sleep does not, and wakes all its sleepers. */
void shmt_futex_wake(_Atomic uint32_t *futex);

/* Starts a detached thread that blocks all signals but those for faults. Returns 0 or an errno. */
int shmt_start_thread(const char *name, void *(*run)(void *), void *argument);

#endif
