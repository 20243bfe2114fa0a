#include "wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define YIELD_TIME (200 * SHMT_MICROSECOND)
/* A yield that lasts longer went to a task that does not yield back. A sleeper would have been
 * woken ahead of that task, so after a few of these, stop yielding for a while. */
#define COSTLY_YIELD (700 * SHMT_MICROSECOND)
#define COSTLY_YIELD_WEIGHT 8
#define COSTLY_YIELD_LIMIT (2 * COSTLY_YIELD_WEIGHT)
#define NO_YIELD_TIME (50 * SHMT_MILLISECOND)

int64_t shmt_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SHMT_SECOND + now.tv_nsec;
}

static void learn_from_yield(shmt_patience *patience, int64_t took, int64_t now) {
    if (took < COSTLY_YIELD) {
        if (patience->costly_yields) patience->costly_yields--;
    } else if (patience->costly_yields > COSTLY_YIELD_WEIGHT) {
        patience->costly_yields = COSTLY_YIELD_LIMIT;
        patience->no_yield_until = now + NO_YIELD_TIME;
    } else {
        patience->costly_yields += COSTLY_YIELD_WEIGHT;
    }
}

static bool yield_until(shmt_patience *patience, shmt_condition met, void *subject, int64_t now,
                        int64_t until) {
    while (now < until && now >= patience->no_yield_until) {
        int64_t before = now;
        sched_yield();
        now = shmt_now();
        learn_from_yield(patience, now - before, now);
        if (met(subject)) return true;
    }
    return false;
}

bool shmt_keep_vigil(shmt_vigil *vigil, shmt_patience *patience, shmt_condition met, void *subject,
                     int64_t until) {
    int64_t now = vigil->began = shmt_now(), span = vigil->pays ? vigil->longest : YIELD_TIME;
    return yield_until(patience, met, subject, now, until < now + span ? until : now + span);
}

void shmt_review_vigil(shmt_vigil *vigil, bool woken) {
    vigil->pays = woken && vigil->longest && shmt_now() - vigil->began < vigil->longest;
}

bool shmt_yield(shmt_patience *patience, shmt_condition met, void *subject, int64_t until) {
    return shmt_keep_vigil(&(shmt_vigil){0}, patience, met, subject, until);
}

/* Not the private futex calls: those do not reach other processes. */
int shmt_sleep(_Atomic uint32_t *word, uint32_t seen, int64_t until) {
    int64_t left = until - shmt_now();
    if (left <= 0) return ETIMEDOUT;
    struct timespec span = {left / SHMT_SECOND, left % SHMT_SECOND};
    return syscall(SYS_futex, word, FUTEX_WAIT, seen, &span, NULL, 0) ? errno : 0;
}

void shmt_wake(_Atomic uint32_t *word) {
    atomic_fetch_add(word, 1);
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int shmt_start_thread(const char *name, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) return error;
    pthread_setname_np(thread, name); /* here, as the thread may not run for a while */
    pthread_detach(thread);
    return 0;
}
