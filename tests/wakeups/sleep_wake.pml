/* The protocols by which the C core sleeps and wakes, on a processor with store buffers.
 *
 * Each process's stores wait in its own FIFO buffer, and reach memory at any later time (x86-TSO).
 * A sequentially consistent store is a store and then a fence, which waits for that buffer to
 * empty. A futex wait has no timeout here, so a lost wake-up is an "invalid end state".
 *
 * Choose a protocol with -DRING, -DSELECTOR or -DBARRIER, and drop a fence with -DWITHOUT=ITS_NAME.
 * A comment of the form "file function: code" quotes the code that a step stands for.
 * test_model_quotes.py checks that the functions still have that code, in that order.
 */
#define ROUNDS 3
#define PROCESSES 3
#define PEERS 2

#define PROGRESS_FENCE 1
#define REQUEST_FENCE 2
#ifndef WITHOUT
#define WITHOUT 0
#endif

/* The shared words. Process 0 is the one that several others may wait for. */
#define FUTEX 0
#define PROGRESS(process) (1 + process)
#define REQUEST(process) (1 + PROCESSES + process)
#define WORDS (1 + 2 * PROCESSES)
byte memory[WORDS];
bool asleep[PROCESSES];
byte socket_bytes;

/* No process needs a value that it stored itself, so loads go straight to memory. */
chan buffer[PROCESSES] = [2 * ROUNDS + 2] of {byte, byte};
#define store(word, value) buffer[me]!word, value
#define fence(name) (name == WITHOUT || len(buffer[me]) == 0)

proctype drain(byte me) {
    byte word, value;
end:
    do
    :: atomic { buffer[me]?word, value -> memory[word] = value; word = 0; value = 0 }
    od
}

/* Entering the kernel empties the buffer too. */
inline futex_wait(seen) {
    /* wait.c shmt_futex_wait: syscall(SYS_futex, futex, FUTEX_WAIT, seen, */
    atomic { len(buffer[me]) == 0 -> asleep[me] = (memory[FUTEX] == seen); seen = 0 }
    !asleep[me]
}

inline futex_wake() {
    /* wait.c shmt_futex_wake: atomic_fetch_add(futex, 1); */
    atomic { len(buffer[me]) == 0 -> memory[FUTEX]++ }
    /* wait.c shmt_futex_wake: syscall(SYS_futex, futex, FUTEX_WAKE, INT_MAX, */
    atomic { asleep[0] = false; asleep[1] = false; asleep[2] = false }
}

#if defined(RING) || defined(SELECTOR)
/* One end makes progress, and the others wait for it. Progress is a record, free space, a count of
 * messages taken, or a close. Two waiters are a queue's readers, and one is the end of a pipe or a
 * queue's writer. */
#ifdef SELECTOR
#define WAITERS 1
#else
#define WAITERS PEERS
#endif

proctype waker(byte me) {
    byte round, peer, number, served[PROCESSES];
    bool requested;
    for (round : 1 .. ROUNDS) {
        /* The reader polls the tag, so the store of `produced` is the fence after it. */
        /* shm/ring_view.h write_record: atomic_store_explicit(&record->tag, tag, memory_order_release); */
        /* shm/ring_view.h write_record: atomic_store(&mine->produced, */
        /* shm/ring.c ring_send: write_record(out, */
        /* shm/fanout.c fanout_send: write_record(out, */
        /* shm/ring.c consume_record: atomic_store(&self->mine->consumed, */
        /* shm/ring.c receive_and_count: atomic_store(&self->mine->taken, */
        /* shm/ring.c ring_finish: atomic_store(&self->mine->liveness.futex, */
        /* shm/fanout.c fanout_finish: atomic_store(&self->mine->liveness.futex, */
        store(PROGRESS(0), round);
        fence(PROGRESS_FENCE);

        /* shm/ring.c ring_send: wake_peer(self, out, SHMT_DATA); */
        /* shm/fanout.c fanout_send: wake_readers(self); */
        /* shm/ring.c consume_record: wake_peer(self, in, SHMT_SPACE); */
        /* shm/ring.c receive_and_count: wake_peer(self, &self->in, SHMT_SPACE); */
        /* shm/ring.c ring_finish: wake_peer(self, &self->out, SHMT_DATA); */
        /* shm/fanout.c fanout_finish: wake_readers(self); */
        requested = false;
        for (peer : 1 .. WAITERS) {
            /* shm/ring.c wake_peer: number = atomic_load(&request->futex_request); */
            /* shm/fanout.c wake_readers: atomic_load(&each->side->requests[SHMT_DATA].futex_request); */
            atomic {
                number = memory[REQUEST(peer)];
                requested = requested || number != served[peer];
                served[peer] = number;
                number = 0
            }
        }
        if
#ifdef RING
        /* shm/ring.c wake_peer: shmt_futex_wake(&self->mine->wakeups[event]); */
        /* shm/fanout.c wake_readers: if (requested) shmt_futex_wake( */
        :: requested -> futex_wake()
#else
        /* shm/ring.c wake_peer: number = atomic_load(&request->socket_request); */
        /* shm/ring.c wake_peer: send(self->channel.socket, */
        :: requested -> atomic { len(buffer[me]) == 0 -> socket_bytes++ }
#endif
        :: else
        fi
    }
}

#define READY (memory[PROGRESS(0)] >= round)
proctype waiter(byte me) {
    byte round, seen, issued;
    for (round : 1 .. ROUNDS) {
        do
        /* shm/ring.c ring_wait: if (is_ready(self) || */
        /* shm/fanout.c fanout_wait: if (can_write(self) || (!idle */
        /* channel.c shmt_arm: if (!shmt_is_ready(channel, interests)) { */
        :: READY -> break
        :: else ->
#ifdef RING
            /* shm/ring.c ring_wait: seen = atomic_load(&self->theirs->wakeups[event]); */
            /* shm/fanout.c fanout_wait: seen = atomic_load(futex); */
            seen = memory[FUTEX];
#else
            /* channel.c shmt_arm: request_wakeup(channel, interests); */
            /* binding/poller.c park: request_wakeup(channel, entry->interests) */
            /* shm/ring.c ring_request_wakeup: shmt_pool_read_socket( */
            atomic { len(buffer[me]) == 0 -> socket_bytes = 0 }
#endif
            /* shm/ring.c ring_wait: atomic_store(&self->mine->requests[event].futex_request, */
            /* shm/fanout.c fanout_wait: atomic_store(&self->mine->requests[SHMT_SPACE].futex_request, */
            /* shm/ring.c ring_request_wakeup: atomic_store(&self->mine->requests[SHMT_SPACE].socket_request, */
            /* shm/ring.c ring_request_wakeup: atomic_store(&self->mine->requests[SHMT_DATA].socket_request, */
            atomic { issued++; store(REQUEST(me), issued) }
            fence(REQUEST_FENCE);
            if
            /* shm/ring.c ring_wait: if (is_ready(self)) return true; */
            /* shm/fanout.c fanout_wait: if (can_write(self) || self->slow_reader != slow_reader) return true; */
            /* channel.c shmt_arm: if (!shmt_is_ready(channel, interests)) return SHMT_OK; */
            /* binding/poller.c park: return !is_ready(entry); */
            :: READY -> seen = 0
#ifdef RING
            /* shm/ring.c ring_wait: shmt_futex_wait(&self->theirs->wakeups[event], seen, until); */
            /* shm/fanout.c fanout_wait: shmt_futex_wait(futex, seen, until) */
            :: else -> futex_wait(seen)
#else
            :: else -> socket_bytes > 0 /* the caller's select, or the poller's epoll_wait */
#endif
            fi
        od
    }
}

init {
    byte peer;
    atomic {
        run waker(0);
        run drain(0);
        for (peer : 1 .. WAITERS) { run waiter(peer); run drain(peer) }
    }
}
#endif

#ifdef BARRIER
/* The steps of a workspace, in which every rank both waits and wakes. */
#define STEPS 2

/* Loads the other ranks' sequence numbers one at a time, from where it last stopped. */
inline count_arrivals() {
    /* collectives/workspace.c all_have_arrived: atomic_load(sequence_of(self, self->arrived)) == sequence */
    do
    :: atomic { arrived < PROCESSES && (arrived == me || memory[PROGRESS(arrived)] >= step) -> arrived++ }
    :: else -> break
    od
}

proctype rank(byte me) {
    byte step, arrived, seen, peer;
    for (step : 1 .. STEPS) {
        /* collectives/workspace.c shmt_next_step: atomic_store(sequence_of(self, self->rank), */
        atomic { arrived = 0; store(PROGRESS(me), step) }
        fence(PROGRESS_FENCE);
        /* collectives/workspace.c shmt_next_step: if (all_have_arrived(self)) */
        count_arrivals();
        if
        /* collectives/workspace.c shmt_next_step: wake_sleepers(self); */
        :: arrived == PROCESSES ->
            for (peer : 0 .. PROCESSES - 1) {
                if
                /* collectives/workspace.c wake_sleepers: atomic_load(shmt_sleep_step_word( */
                /* collectives/workspace.c wake_sleepers: wake_all(self); */
                :: memory[REQUEST(peer)] == step -> futex_wake(); break
                :: else
                fi
            }
            peer = 0
        :: else
        fi;
        do
        :: arrived == PROCESSES -> break
        :: else ->
            /* collectives/workspace.c sleep_once: seen = atomic_load(futex); */
            seen = memory[FUTEX];
            /* collectives/workspace.c sleep_once: atomic_store(shmt_sleep_step_word( */
            store(REQUEST(me), step);
            fence(REQUEST_FENCE);
            /* collectives/workspace.c sleep_once: if (arrived_or_failed(self) || */
            count_arrivals();
            if
            :: arrived == PROCESSES -> seen = 0
            /* collectives/workspace.c sleep_once: shmt_futex_wait(futex, seen, until) */
            /* collectives/workspace.c wait_for_all: if (all_have_arrived(self)) { */
            :: else -> futex_wait(seen); count_arrivals()
            fi
        od
    }
}

init {
    byte peer;
    atomic { for (peer : 0 .. PROCESSES - 1) { run rank(peer); run drain(peer) } }
}
#endif
