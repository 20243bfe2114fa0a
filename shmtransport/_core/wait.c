/* The yielding and sleeping stages of a wait. wait.h has the overview. */
#include "wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#define YIELD_TIME (200 * SHMT_MICROSECOND)
/* This is well above YIELD_TIME, because peers that all sleep lengthen each other's waits, and must
 * still find their way back to yielding. */
#define LONG_WAIT (3 * YIELD_TIME)
#define MAX_LONG_WAITS 4
/* A yield that lasts this long gave the CPU to a task that does not yield it back. The scheduler
 * would have run a sleeper ahead of that task, so after a few such yields we stop yielding for a
 * while. */
#define COSTLY_YIELD (700 * SHMT_MICROSECOND)
#define COSTLY_YIELD_WEIGHT 8
#define COSTLY_YIELD_LIMIT (2 * COSTLY_YIELD_WEIGHT)
#define NO_YIELD_TIME (50 * SHMT_MILLISECOND)

int64_t shmt_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SHMT_SECOND + now.tv_nsec;
}

static void record_yield(shmt_backoff *backoff, int64_t took, int64_t now) {
    if (took < COSTLY_YIELD) {
        if (backoff->costly_yields) backoff->costly_yields--;
    } else if (backoff->costly_yields > COSTLY_YIELD_WEIGHT) {
        backoff->costly_yields = COSTLY_YIELD_LIMIT;
        backoff->no_yield_until = now + NO_YIELD_TIME;
    } else {
        backoff->costly_yields += COSTLY_YIELD_WEIGHT;
    }
}

static bool yield_until(shmt_backoff *backoff, shmt_condition condition, void *context, int64_t now,
                        int64_t until) {
    while (now < until && now >= backoff->no_yield_until) {
        int64_t before = now;
        sched_yield();
        now = shmt_now();
        record_yield(backoff, now - before, now);
        if (condition(context)) return true;
    }
    return false;
}

bool shmt_busy_wait(shmt_busy_poll *busy_poll, shmt_backoff *backoff, shmt_condition condition,
                    void *context, int64_t until) {
    int64_t now = busy_poll->began = shmt_now();
    int64_t timeout = busy_poll->long_waits < MAX_LONG_WAITS ? YIELD_TIME : 0;
    if (busy_poll->worthwhile && busy_poll->max_time > timeout) timeout = busy_poll->max_time;
    if (now + timeout < until) until = now + timeout;
    if (!yield_until(backoff, condition, context, now, until)) return false;
    busy_poll->long_waits = 0;
    return true;
}

void shmt_update_busy_poll(shmt_busy_poll *busy_poll, bool woken) {
    int64_t waited = shmt_now() - busy_poll->began;
    busy_poll->worthwhile = woken && waited < busy_poll->max_time;
    if (waited >= LONG_WAIT)
        busy_poll->long_waits += busy_poll->long_waits < MAX_LONG_WAITS;
    else if (woken)
        busy_poll->long_waits = 0;
}

bool shmt_yield(shmt_backoff *backoff, shmt_condition condition, void *context, int64_t until) {
    return shmt_busy_wait(&(shmt_busy_poll){0}, backoff, condition, context, until);
}

/* FUTEX_PRIVATE_FLAG is left out, because private futexes do not work between processes. */
int shmt_futex_wait(_Atomic uint32_t *futex, uint32_t seen, int64_t until) {
    int64_t left = until - shmt_now();
    if (left <= 0) return ETIMEDOUT;
    struct timespec timeout = shmt_timespec(left);
    return syscall(SYS_futex, futex, FUTEX_WAIT, seen, &timeout, NULL, 0) ? errno : 0;
}

void shmt_futex_wake(_Atomic uint32_t *futex) {
    atomic_fetch_add(futex, 1);
    syscall(SYS_futex, futex, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int shmt_start_thread(const char *name, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    /* Blocking one of these would not defer it, but bypass its handler, such as faulthandler's. */
    const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&all, faults[i]);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) return error;
    pthread_setname_np(thread, name); /* set here, because the thread may not run for a while */
    pthread_detach(thread);
    return 0;
}
