/* Spinning, yielding and sleeping, the copy threads, and the choice between two ways to copy. */
#include <pthread.h>

#include "case.h"
#include "collectives/thread_pool.h"
#include "shm/copy.h"

static int polls, true_from;
static shmt_backoff backoff;

static bool condition(void *unused) { return ++polls == true_from; }

static bool spin(int until_poll) {
    polls = 0, true_from = until_poll;
    return shmt_spin(&backoff, condition, NULL);
}

static int yields(void) {
    return CALLS(yield, REQUIRE(!shmt_yield(&backoff, condition, NULL, INT64_MAX)));
}

CASE(a_spin_lasts_five_microseconds_and_seldom_reads_the_clock) {
    EQUAL(CALLS(clock, REQUIRE(spin(64))), 0);
    EQUAL(CALLS(clock, REQUIRE(!spin(0))), 7);
    EQUAL(polls, 7 * 64);
}

CASE(failed_spins_back_off_exponentially_until_one_succeeds) {
    const int skips[] = {0, 0, 1, 3, 7, 15, 31, 63, 127, 127};
    FOR_EACH(wanted, skips) {
        int skipped = 0;
        while (!spin(0) && !polls) skipped++;
        EQUAL(skipped, *wanted);
    }
    while (!spin(1)) {}
    EQUAL(polls, 1);
    spin(0);
    REQUIRE(spin(1));
}

CASE(yielding_ends_with_the_condition_the_deadline_or_200_microseconds) {
    kernel.tick = 0, kernel.yield_time = US;
    EQUAL(yields(), 200);
    EQUAL(CALLS(yield, shmt_yield(&backoff, condition, NULL, kernel.now + 30 * US)), 30);
    EQUAL(CALLS(yield, shmt_yield(&backoff, condition, NULL, kernel.now)), 0);
    true_from = polls + 3;
    EQUAL(CALLS(yield, REQUIRE(shmt_yield(&backoff, condition, NULL, INT64_MAX))), 3);
}

static void yield_times(int count, int64_t each_takes) {
    kernel.yield_time = each_takes;
    while (count--) {
        true_from = polls + 1;
        REQUIRE(shmt_yield(&backoff, condition, NULL, INT64_MAX));
    }
}

CASE(three_costly_yields_stop_yielding_for_50_ms) {
    kernel.tick = 0;
    yield_times(10, 700 * US - 1);
    yield_times(3, 700 * US);
    kernel.now += 50 * MS - 1;
    EQUAL(yields(), 0);
    kernel.now++;
    EQUAL(yields(), 1);
    EQUAL(yields(), 0);
}

CASE(eight_cheap_yields_make_up_for_a_costly_one) {
    kernel.tick = 0;
    yield_times(2, MS);
    for (int round = 0; round < 2; round++) {
        yield_times(8, US);
        yield_times(1, MS);
        yield_times(7, US);
        yield_times(1, MS);
        EQUAL(yields(), 0);
        kernel.now += 50 * MS;
    }
}

CASE(busy_polling_follows_a_wait_that_it_would_have_covered) {
    const struct {
        int64_t max_time, sleep;
        bool woken;
        int yields;
    } waits[] = {{MS, 800 * US - 1, true, 100},
                 {MS, 800 * US, true, 20},
                 {MS, 0, false, 20},
                 {0, 0, true, 20}};
    kernel.tick = 0;
    FOR_EACH(wait, waits) {
        shmt_busy_poll poll = {wait->max_time};
        EQUAL(CALLS(yield, shmt_busy_wait(&poll, &backoff, condition, NULL, INT64_MAX)), 20);
        kernel.now += wait->sleep;
        shmt_update_busy_poll(&poll, wait->woken);
        EQUAL(CALLS(yield, shmt_busy_wait(&poll, &backoff, condition, NULL, INT64_MAX)),
              wait->yields);
    }
}

/* Returns the yields of a wait that lasts that long in all. */
static int wait_for(shmt_busy_poll *poll, int64_t duration, bool woken) {
    int64_t end = kernel.now + duration;
    int count = CALLS(yield, shmt_busy_wait(poll, &backoff, condition, NULL, end));
    kernel.now = end;
    shmt_update_busy_poll(poll, woken);
    return count;
}

CASE(four_long_waits_stop_the_yielding_until_a_short_one_is_woken) {
    shmt_busy_poll poll = {0};
    kernel.tick = 0;
    for (int round = 0; round < 2; round++) {
        for (int wait = 0; wait < 9; wait++)
            EQUAL(wait_for(&poll, 600 * US, true), wait < 4 ? 20 : 0);
        EQUAL(wait_for(&poll, 100 * US, false), 0); /* a timeout says nothing of the traffic */
        EQUAL(wait_for(&poll, 600 * US - 1, true), 0);
    }
}

CASE(a_yield_that_pays_off_forgets_the_long_waits) {
    shmt_busy_poll poll = {0};
    kernel.tick = 0;
    for (int round = 0; round < 2; round++) {
        for (int wait = 0; wait < 3; wait++) EQUAL(wait_for(&poll, MS, true), 20);
        true_from = polls + 1;
        REQUIRE(shmt_busy_wait(&poll, &backoff, condition, NULL, INT64_MAX));
    }
}

CASE(busy_polling_resumes_after_long_waits) {
    shmt_busy_poll poll = {MS};
    kernel.tick = 0;
    for (int wait = 0; wait < 4; wait++) EQUAL(wait_for(&poll, MS, true), 20);
    EQUAL(wait_for(&poll, 900 * US, true), 0);
    EQUAL(wait_for(&poll, 900 * US, true), 90);
}

CASE(a_futex_sleeps_until_the_deadline_unless_it_was_woken) {
    _Atomic uint32_t futex = 5;
    kernel.tick = 0;
    EQUAL(shmt_now(), kernel.now);
    EQUAL(CALLS(futex_wait, EQUAL(shmt_futex_wait(&futex, 5, kernel.now), ETIMEDOUT)), 0);
    EQUAL(CALLS(futex_wait, EQUAL(shmt_futex_wait(&futex, 5, kernel.now + 1), ETIMEDOUT)), 1);
    EQUAL(CALLS(futex_wake, shmt_futex_wake(&futex)), 1);
    EQUAL(futex, 6);
    EQUAL(shmt_futex_wait(&futex, 5, kernel.now + 2500 * MS), 0);
    EQUAL(kernel.slept, 2500 * MS);
}

CASE(a_thread_is_named_and_detached_and_takes_only_faults) {
    EQUAL(CALLS(detach, EQUAL(shmt_start_thread("name", NULL, NULL), 0)), 1);
    REQUIRE(!strcmp(kernel.thread_name, "name"));
    sigset_t own;
    pthread_sigmask(SIG_BLOCK, NULL, &own);
    const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS};
    const int others[] = {SIGHUP, SIGINT, SIGTERM, SIGALRM, SIGUSR1, SIGCHLD};
    FOR_EACH(fault, faults) REQUIRE(!sigismember(&kernel.thread_mask, *fault));
    FOR_EACH(other, others) {
        REQUIRE(sigismember(&kernel.thread_mask, *other) && !sigismember(&own, *other));
    }
    kernel.thread.error = EAGAIN;
    EQUAL(CALLS(detach, EQUAL(shmt_start_thread("name", NULL, NULL), EAGAIN)), 0);
}

/* The pool's workers are held, so the caller runs every part, the last one first. */

static shmt_thread_pool pool;
static size_t part_count, covered_from, first_part;

static void note_part(void *unused, size_t start, size_t end) {
    REQUIRE(start < end && end == covered_from && start % 64 == 0);
    part_count++, covered_from = start, first_part = end;
}

static size_t parts_for(size_t length, size_t weight) {
    part_count = 0, covered_from = length;
    shmt_pool_run(&pool, note_part, NULL, length, weight);
    EQUAL(covered_from, 0);
    return part_count;
}

static void stop_pool(int workers) {
    EQUAL(CALLS(futex_wake, shmt_pool_stop(&pool)), 1);
    EQUAL(CALLS(futex_wake, shmt_pool_stop(&pool)), 0);
    while (workers--) {
        EQUAL(kernel.blocks, 1);
        kernel.held_thread(kernel.held_argument);
    }
}

CASE(work_is_split_into_parts_of_128_kib_or_more) {
    pool.threads = 4;
    EQUAL(CALLS(thread, EQUAL(parts_for(256 * KIB - 1, 1), 1)), 0);
    EQUAL(CALLS(thread, EQUAL(parts_for(256 * KIB, 1), 2)), 3);
    EQUAL(first_part, 128 * KIB);
    EQUAL(CALLS(thread, EQUAL(parts_for(256 * KIB + 1, 1), 2)), 0);
    EQUAL(first_part, 128 * KIB + 64);
    EQUAL(parts_for(128 * KIB, 3), 3);
    EQUAL(parts_for(8 * MIB, 1), 4);
    EQUAL(parts_for(128, MIB), 2); /* a part is at least a cache line */
    EQUAL(kernel.futex_wake.calls + kernel.futex_wait.calls + kernel.clock.calls, 0);
    stop_pool(3);
}

CASE(a_pool_makes_do_with_the_threads_and_the_memory_that_it_gets) {
    pool.threads = 1;
    EQUAL(CALLS(allocate, EQUAL(parts_for(MIB, 1), 1)), 0);
    pool.threads = 4;
    kernel.allocate.error = ENOMEM;
    EQUAL(parts_for(MIB, 1), 1);
    kernel.allocate.error = 0;
    EQUAL(parts_for(MIB, 1), 1);
    pool.threads = 4;
    kernel.thread = (call){.error = EAGAIN, .spared = 1};
    parts_for(MIB, 1);
    EQUAL(parts_for(MIB, 1), 2);
    stop_pool(1);
}

static void while_the_worker_sleeps(void) {
    EQUAL(kernel.clock.calls > kernel.yield.calls + 7, true); /* it has spun */
    REQUIRE(kernel.yield.calls);
    EQUAL(CALLS(futex_wake, parts_for(MIB, 1)), 1);
    kernel.yield.calls = kernel.clock.calls = 0;
    if (kernel.futex_wait.calls == 2) shmt_pool_stop(&pool);
}

static void give_work(void) {
    if (kernel.yield.calls == 1) parts_for(MIB, 1);
    if (kernel.yield.calls == 3) shmt_pool_stop(&pool);
}

CASE(a_worker_that_yields_sees_a_stop_at_once) {
    pool.threads = 2;
    parts_for(MIB, 1);
    kernel.yield.before = give_work;
    EQUAL(CALLS(yield, kernel.held_thread(kernel.held_argument)), 3);
}

static void while_the_worker_is_awake(void) { EQUAL(CALLS(futex_wake, parts_for(MIB, 1)), 0); }

CASE(only_a_sleeping_worker_is_woken) {
    pool.threads = 2;
    parts_for(MIB, 1);
    kernel.futex_wait.before = while_the_worker_sleeps;
    kernel.yield.before = while_the_worker_is_awake;
    kernel.held_thread(kernel.held_argument);
    EQUAL(kernel.futex_wait.calls, 2);
}

/* Only x86-64 has two ways to copy. */

static shmt_copier copier;

/* Copies a MiB, which takes that long. */
static void copy_in(int64_t nanoseconds) {
    kernel.tick = nanoseconds;
    shmt_copy(&copier, received, payload, MIB);
}

CASE(a_copy_is_timed_from_16_kib_on) {
    EQUAL(CALLS(clock, shmt_copy(&copier, received, payload, 16 * KIB - 1)), 0);
    shmt_copy(&copier, received, payload, 16 * KIB);
    REQUIRE(!memcmp(received, payload, 16 * KIB) && !received[16 * KIB]);
#ifdef __x86_64__
    EQUAL(copier.cached_cost, 64 * US);
#endif
}

CASE(the_cache_is_bypassed_only_while_that_is_clearly_faster) {
    copy_in(3000);
    REQUIRE(!memcmp(received, payload, MIB));
#ifdef __x86_64__
    const int64_t samples_and_estimates[][2] = {{3400, 3100}, {99999, 3875}, {3000, 3000}};
    FOR_EACH(each, samples_and_estimates) {
        copy_in((*each)[0]);
        EQUAL(copier.cached_cost, (*each)[1]);
    }
    for (int copy = 5; copy < 128; copy++) copy_in(3000);
    EQUAL(copier.bypass_cost, 0);
    copy_in(2000); /* the trial */
    copy_in(3000);
    EQUAL(copier.bypass_cost, 2000);
    copy_in(3004);
    copy_in(1500);
    EQUAL(copier.bypass_cost, 1500);
    for (int copy = 132; copy < 256; copy++) copy_in(1500);
    EQUAL(copier.cached_cost, 3001);
    copy_in(1000); /* the trial, which is now of the cache */
    EQUAL(copier.cached_cost, 1000);
#endif
}
