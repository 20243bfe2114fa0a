/* A pipe's rings, and what all channels share: the descriptor, the watcher and forks. */
#include "shm/ring.h"

#include <sys/socket.h>

#include "case.h"

#define SMALL 4096 /* a segment whose rings have 24 slots */
#define READ SHMT_READABLE
#define WRITE SHMT_WRITABLE

static shmt_channel *near, *far;

static void open_rings(size_t size) {
    int sockets[2];
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    new_segment(size);
    shmt_segment first = mapped_as(0, 0), second = mapped_as(1, 0);
    near = shmt_ring_open(&first, sockets[0], 20 * MIB);
    far = shmt_ring_open(&second, sockets[1], 20 * MIB);
    REQUIRE(!first.base && !second.base);
}

static void close_rings(void) {
    if (near) shmt_destroy(near);
    if (far) shmt_destroy(far);
}

static void kill_far(void) { shmt_destroy(far), far = NULL; }
static void send_one(void) { EQUAL(send_bytes(near, 48), SHMT_OK); }
static void receive_one(void) { EQUAL(receive_bytes(far, 48), SHMT_OK); }

static int fill(void) {
    int count = 0;
    while (send_bytes(near, 48) == SHMT_OK) count++;
    return count;
}

static bool wait_for(shmt_channel *end, unsigned interest, bool idle) {
    return end->ops->wait(end, interest, kernel.now + 25 * MS, idle);
}

static shmt_record *record_at(uint64_t position) {
    return (shmt_record *)(memory + 1024 + position);
}

CASE(a_segment_has_the_documented_layout) {
    EQUAL(offsetof(shmt_side, requests), 8);
    EQUAL(offsetof(shmt_side, wakeups), 24);
    EQUAL(shmt_header_bytes(2), 896);
    EQUAL(shmt_ring_capacity(1024 + 2 * 1280 + 255), 1280);
    EQUAL(shmt_shared_capacity(896 + 1280 + 127, 2), 1280);
    EQUAL(shmt_tag(1, SHMT_FIRST_RECORD, 5), 0x1a1000005);
    open_rings(SMALL);
    EQUAL(fill(), 23);
    EQUAL(near->bytes_out, 23 * 48);
    EQUAL(send_bytes(far, 5), SHMT_OK);
    EQUAL(record_at(1536)->tag, 0xa1000005);
    EQUAL(receive_bytes(near, 5), SHMT_OK);
    receive_one();
    EQUAL(fill(), 1);
    close_rings();
}

CASE(a_message_is_cut_by_its_size_the_ring_and_whether_the_reader_is_behind) {
    const struct {
        size_t segment, length;
        bool behind;
        uint64_t first_record;
    } messages[] = {
        {SMALL, 1000, false, 384},
        {4 * MIB, 3071, false, 3136},
        {4 * MIB, 3072, false, 1600},
        {4 * MIB, 3168, false, 1600},
        {4 * MIB, 3169, false, 1664},
        {4 * MIB, MIB, false, 64 * KIB},
        {4 * MIB, 128 * KIB, true, 64 * KIB},
        {4 * MIB, 128 * KIB + 1, true, 64 * KIB + 64},
        {4 * MIB, MIB, true, 256 * KIB},
    };
    FOR_EACH(each, messages) {
        open_rings(each->segment);
        send_one();
        if (!each->behind) receive_one();
        EQUAL(send_bytes(near, each->length), SHMT_OK);
        EQUAL(shmt_record_bytes(shmt_tag_payload(record_at(64)->tag)), each->first_record);
        if (each->behind) receive_one();
        EQUAL(receive_bytes(far, each->length), SHMT_OK);
        close_rings();
    }
}

CASE(the_limit_counts_all_the_parts) {
    open_rings(SMALL);
    near->max_message_bytes = far->max_message_bytes = 10;
    shmt_part parts[] = {{payload, 4}, {NULL, 0}, {payload + 4, 6}, {payload, 1}};
    EQUAL(shmt_send(near, parts, 4), SHMT_TOO_LARGE);
    EQUAL(shmt_send(near, parts, 3), SHMT_OK);
    EQUAL(shmt_receive(far, received), SHMT_SYSTEM_ERROR); /* before a peek */
    EQUAL(errno, EINVAL);
    EQUAL(receive_bytes(far, 10), SHMT_OK);
    close_rings();
}

/* Each of these runs as the other end wakes it, and asks for the next wake-up. */
static void keep_receiving(void) {
    receive_bytes(far, 20 * MIB);
    sides[1].requests[SHMT_DATA].futex_request += 2;
}

static void keep_sending(void) {
    send_bytes(near, 20 * MIB);
    sides[0].requests[SHMT_SPACE].futex_request += 2;
}

CASE(a_call_returns_after_8_mib_more_than_the_ring_holds) {
    const uint64_t pause = 8 * MIB + 256 * KIB;
    open_rings(1024 + 512 * KIB);
    (kernel.futex_wake.before = keep_receiving)();
    EQUAL(send_bytes(near, 20 * MIB), SHMT_AGAIN);
    REQUIRE(near->bytes_out >= pause && near->bytes_out < pause + 64 * KIB);
    sides[1].requests[SHMT_DATA].futex_request -= 2;
    (kernel.futex_wake.before = keep_sending)();
    uint64_t before = far->incoming.received;
    EQUAL(receive_bytes(far, 20 * MIB), SHMT_AGAIN);
    EQUAL((far->incoming.received - before - pause) / (64 * KIB), 0);
    close_rings();
}

CASE(a_deferred_send_stops_before_its_last_record) {
    open_rings(SMALL);
    near->commit = SHMT_COMMIT_LATER;
    EQUAL(send_bytes(near, 500), SHMT_AGAIN);
    EQUAL(near->commit, SHMT_COMMIT_READY);
    EQUAL(near->bytes_out, 368);
    EQUAL(receive_bytes(far, 500), SHMT_AGAIN);
    near->commit = SHMT_COMMIT_NOW;
    shmt_abandon(near);
    send_one();
    EQUAL(receive_bytes(far, 500), SHMT_ABANDONED);
    receive_one();
    close_rings();
}

CASE(each_request_gets_one_wakeup_and_no_other_call_makes_one) {
    open_rings(SMALL);
    for (int round = 0; round < 3; round++) {
        REQUIRE(wait_for(far, READ, true));
        EQUAL(CALLS(futex_wake, send_one()), 1);
        EQUAL(CALLS(futex_wake, fill()), 0);
        REQUIRE(wait_for(near, WRITE, true));
        EQUAL(CALLS(futex_wake, receive_one()), 1);
        EQUAL(CALLS(futex_wake, while (!receive_bytes(far, 48)){}), 0);
    }
    far->ops->wait(far, READ, kernel.now + kernel.tick, true); /* too late to sleep */
    EQUAL(CALLS(futex_wake, send_one()), 0);
    EQUAL(kernel.send.calls, 0);
    close_rings();
}

CASE(a_receiver_that_drains_wakes_the_sender_with_the_last_record) {
    open_rings(SMALL);
    far->drains = true;
    fill();
    REQUIRE(wait_for(near, WRITE, true));
    kernel.futex_wake.calls = 0;
    while (shmt_is_ready(far, READ)) {
        EQUAL(kernel.futex_wake.calls, 0);
        receive_one();
    }
    EQUAL(kernel.futex_wake.calls, 1);
    close_rings();
}

CASE(a_wait_yields_and_then_sleeps_and_stops_when_it_is_ready) {
    open_rings(SMALL);
    REQUIRE(!far->ops->spin(far, READ) && near->ops->spin(near, WRITE));
    EQUAL(CALLS(yield, EQUAL(CALLS(futex_wait, REQUIRE(wait_for(far, READ, true))), 1)), 0);
    EQUAL(CALLS(yield, EQUAL(CALLS(futex_wait, REQUIRE(wait_for(far, READ, false))), 1)), 19);
    kernel.futex_wait.error = EINTR;
    REQUIRE(!wait_for(far, READ, true));
    kernel.futex_wait.calls = 0;
    kernel.yield.before = send_one;
    EQUAL(CALLS(yield, REQUIRE(wait_for(far, READ, false))), 1);
    EQUAL(CALLS(clock, REQUIRE(wait_for(far, READ, false))), 0);
    REQUIRE(far->ops->spin(far, READ));
    receive_one();
    kernel.clock.before = send_one; /* just before it asks for a wake-up */
    REQUIRE(wait_for(far, READ, true));
    EQUAL(kernel.futex_wait.calls, 0);
    kernel.clock.before = NULL;
    fill();
    REQUIRE(!near->ops->spin(near, WRITE));
    close_rings();
}

CASE(a_close_wakes_both_of_the_peers_waits) {
    open_rings(SMALL);
    fill();
    wait_for(near, READ, true), wait_for(near, WRITE, true);
    EQUAL(CALLS(futex_wake, shmt_finish(far, false)), 2);
    REQUIRE(shmt_is_ready(near, READ) && shmt_is_ready(near, WRITE) && !shmt_is_ready(near, 0));
    close_rings();
}

CASE(a_close_fails_only_if_messages_were_lost_to_a_death_or_to_damage) {
    const struct {
        uint32_t peer;
        bool unread;
        shmt_status status;
        bool says_closed;
    } closes[] = {
        {0, true, SHMT_OK, true},
        {SHMT_LIVENESS_CLOSED, true, SHMT_OK, true},
        {SHMT_LIVENESS_DIED, false, SHMT_OK, false},
        {SHMT_LIVENESS_DIED, true, SHMT_PEER_DIED, false},
        {SHMT_LIVENESS_CORRUPT, true, SHMT_CORRUPT, false},
    };
    FOR_EACH(each, closes) {
        open_rings(SMALL);
        send_one();
        if (!each->unread) receive_one();
        EQUAL(send_bytes(near, MIB), SHMT_AGAIN); /* which was never sent, and so is not lost */
        if (each->peer) sides[1].liveness.futex = each->peer;
        EQUAL(shmt_finish(near, false), each->status);
        EQUAL(sides[0].liveness.futex == SHMT_LIVENESS_CLOSED, each->says_closed);
        close_rings();
    }
}

CASE(a_cut_socket_is_found_after_a_sleep_or_by_arming) {
    for (int arms = 0; arms < 2; arms++) {
        open_rings(SMALL);
        shutdown(near->socket, SHUT_RDWR);
        kernel.futex_wait.error = EAGAIN;
        EQUAL(CALLS(poll, wait_for(far, READ, true)), 0);
        kernel.futex_wait.error = 0;
        arms ? shmt_arm(far, READ) : wait_for(far, READ, true);
        EQUAL(receive_bytes(far, 0), SHMT_PEER_DIED);
        EQUAL(send_bytes(near, 0), SHMT_PEER_DIED);
        close_rings();
    }
}

CASE(only_a_lasting_error_makes_arming_look_for_a_hang_up) {
    const int errors_and_looks[][2] = {{EAGAIN, 0}, {EINTR, 0}, {ECONNRESET, 1}};
    open_rings(SMALL);
    FOR_EACH(each, errors_and_looks) {
        kernel.recv.error = (*each)[0];
        EQUAL(CALLS(poll, shmt_arm(far, READ)), (*each)[1]);
    }
    kernel.recv.error = 0;
    send_one(), receive_one();
    errno = ECONNRESET;
    EQUAL(CALLS(poll, shmt_arm(far, READ)), 0);
    close_rings();
}

CASE(a_counter_that_goes_backwards_or_ahead_is_damage) {
    const uint64_t positions[] = {0, 25 * 64};
    FOR_EACH(position, positions) {
        open_rings(SMALL);
        fill(), receive_one(), fill();
        sides[1].consumed = shmt_scramble(*position);
        fill();
        EQUAL(send_bytes(near, 0), SHMT_CORRUPT);
        EQUAL(receive_bytes(near, 0), SHMT_CORRUPT);
        EQUAL(send_bytes(far, 0), SHMT_CORRUPT);
        EQUAL(sides[1].liveness.futex, SHMT_LIVENESS_CORRUPT);
        close_rings();
    }
}

CASE(a_reader_that_is_stuck_finds_out_when_it_waits_or_arms) {
    for (int way = 0; way < 6; way++) {
        open_rings(SMALL);
        _Atomic uint64_t *words[] = {&sides[0].produced, &sides[1].consumed, &sides[1].taken};
        *words[way / 2] = shmt_scramble(64);
        wait_for(far, WRITE, true);
        EQUAL(receive_bytes(far, 0), SHMT_AGAIN);
        way % 2 ? shmt_arm(far, READ) : wait_for(far, READ, true);
        EQUAL(receive_bytes(far, 0), SHMT_CORRUPT);
        close_rings();
    }
}

CASE(the_descriptor_is_ready_for_what_was_armed_and_nothing_else) {
    open_rings(SMALL);
    int reader = shmt_descriptor(far), writer = shmt_descriptor(near);
    REQUIRE(fcntl(reader, F_GETFD) == FD_CLOEXEC && fcntl(far->wakeup_fd, F_GETFD) == FD_CLOEXEC);
    for (int round = 0; round < 3; round++) {
        EQUAL(CALLS(epoll_ctl, EQUAL(shmt_arm(far, READ), SHMT_OK)), 0);
        REQUIRE(!is_readable(reader));
        EQUAL(CALLS(send, fill()), 1);
        EQUAL(recv(far->socket, received, 9, MSG_PEEK), 1);
        EQUAL(CALLS(recv, shmt_arm(far, READ)), 0);
        REQUIRE(is_readable(far->wakeup_fd));
        shmt_arm(near, READ);
        EQUAL(CALLS(send, receive_one()), 0);
        fill();
        shmt_arm(near, WRITE);
        REQUIRE(is_readable(reader) && !is_readable(writer));
        while (!receive_bytes(far, 48)) {}
        REQUIRE(is_readable(writer));
    }
    fill();
    shmt_arm(far, WRITE);
    shmt_arm(near, WRITE);
    EQUAL(CALLS(send, send_bytes(far, 0)), 1); /* for the earlier request to read */
    shmt_arm(near, WRITE);
    EQUAL(CALLS(send, send_bytes(far, 0)), 0);
    close_rings();
}

CASE(a_message_that_comes_during_arming_shows) {
    open_rings(SMALL);
    kernel.recv.before = send_one;
    EQUAL(shmt_arm(far, READ), SHMT_OK);
    REQUIRE(is_readable(shmt_descriptor(far)));
    close_rings();
}

CASE(a_descriptor_that_cannot_be_made_leaves_nothing_and_can_be_asked_for_again) {
    const struct {
        call *failing;
        int spared;
    } steps[] = {{&kernel.epoll_create},
                 {&kernel.eventfd},
                 {&kernel.epoll_ctl},
                 {&kernel.epoll_ctl, 1},
                 {&kernel.thread}};
    open_rings(SMALL);
    FOR_EACH(step, steps) {
        *step->failing = (call){.error = EMFILE, .spared = step->spared};
        EQUAL(shmt_descriptor(far), -1);
        EQUAL(errno, EMFILE);
        EQUAL(shmt_arm(far, READ), SHMT_SYSTEM_ERROR);
        step->failing->error = 0;
    }
    EQUAL(CALLS(thread, REQUIRE(shmt_descriptor(far) > 2)), 1);
    close_rings();
}

static void take_standard_descriptors(void) {
    for (int number = 0; number < 3; number++) {
        close(3);
        int moved = shmt_above_stdio(dup2(segment_file, number));
        REQUIRE(moved == 3 && fcntl(number, F_GETFD) < 0 && fcntl(3, F_GETFD) == FD_CLOEXEC);
        EQUAL(shmt_above_stdio(3), 3);
    }
    errno = EMFILE;
    REQUIRE(shmt_above_stdio(-1) == -1 && errno == EMFILE);
}

CASE(a_descriptor_moves_just_above_the_standard_ones) {
    segment_file = dup2(1, 40);
    in_child(take_standard_descriptors);
}

static void between_checks(void) {
    EQUAL(kernel.slept, 25 * MS);
    EQUAL(kernel.shutdown.calls, kernel.nanosleep.calls > 2);
    if (kernel.nanosleep.calls == 2) sides[1].liveness.futex = SHMT_LIVENESS_DIED;
    if (kernel.nanosleep.calls == 4) sides[1].requests[SHMT_DATA].socket_request = 0;
}

CASE(one_thread_watches_for_deaths_and_wiped_requests_while_it_is_needed) {
    open_rings(SMALL);
    EQUAL(CALLS(thread, (shmt_descriptor(near), shmt_arm(far, READ))), 1);
    kernel.nanosleep.before = between_checks;
    kernel.held_thread(kernel.held_argument);
    EQUAL(kernel.nanosleep.calls, 4);
    REQUIRE(is_readable(shmt_descriptor(near)));
    EQUAL(receive_bytes(far, 0), SHMT_CORRUPT);
    close_rings();
    open_rings(SMALL);
    EQUAL(CALLS(thread, shmt_descriptor(near)), 1);
    close_rings();
}

static void use_inherited_rings(void) {
    REQUIRE(far->forked && near->socket == -1 && near->epoll_fd == -1 && near->wakeup_fd == -1);
    EQUAL(shmt_mapped_bytes(), 0);
    EQUAL(send_bytes(near, 0), SHMT_FORKED);
    EQUAL(receive_bytes(far, 0), SHMT_FORKED);
    EQUAL(shmt_receive(far, received), SHMT_FORKED);
    EQUAL(shmt_arm(far, READ), SHMT_FORKED);
    errno = 0;
    REQUIRE(shmt_descriptor(near) == -1 && errno == EBADF);
    EQUAL(shmt_finish(near, false), SHMT_OK);
    shmt_channel *inherited[] = {near, far};
    EQUAL(CALLS(thread, (open_rings(SMALL), shmt_descriptor(near))), 2);
    REQUIRE(!far->next->next);
    FOR_EACH(each, inherited) shmt_destroy(*each);
    send_one(), receive_one();
}

CASE(a_child_refuses_inherited_channels_and_starts_its_own_threads) {
    open_rings(SMALL);
    shmt_channel *oldest[] = {near, far};
    open_rings(SMALL);
    shmt_destroy(oldest[1]), shmt_destroy(oldest[0]);
    shmt_descriptor(near);
    in_child(use_inherited_rings);
    send_one(), receive_one();
    kill_far();
    EQUAL(send_bytes(near, 0), SHMT_PEER_DIED);
    close_rings();
}

CASE(a_mapping_needs_its_minimum_size_and_a_side_that_exists) {
    const struct {
        size_t size;
        unsigned side, sides;
    } smallest[] = {{4096, 1, 0}, {896 + 3072, 1, 2}, {128 + 384 * 200 + 3072, 199, 200}};
    FOR_EACH(each, smallest) {
        new_segment(each->size);
        shmt_segment segment = mapped_as(each->side, each->sides), other;
        EQUAL(shmt_mapped_bytes(), each->size);
        EQUAL(shmt_liveness_status(&sides[each->side].liveness), SHMT_OK);
        EQUAL(shmt_ring_map(&other, segment_file, each->size - 1, 0, each->sides), EINVAL);
        EQUAL(shmt_ring_map(&other, segment_file, each->size, each->side + 1, each->sides), EINVAL);
        shmt_segment_unmap(&segment), shmt_segment_unmap(&segment);
        EQUAL(shmt_liveness_status(&sides[each->side].liveness), SHMT_PEER_DIED);
    }
}

CASE(a_mapping_that_fails_at_any_step_leaves_nothing) {
    const struct {
        call *failing;
        int spared;
    } steps[] = {{&kernel.mmap},     {&kernel.mmap, 1}, {&kernel.mmap, 2},    {&kernel.madvise},
                 {&kernel.allocate}, {&kernel.thread},  {&kernel.robust_list}};
    new_segment(MIB);
    shmt_segment segment;
    kernel.runs_threads = true;
    FOR_EACH(step, steps) {
        *step->failing = (call){.error = ENOMEM, .spared = step->spared};
        EQUAL(shmt_ring_map(&segment, segment_file, MIB, 199, 200), ENOMEM);
        EQUAL(kernel.mapped + kernel.blocks + sides[199].liveness.futex, 0);
        step->failing->error = 0;
    }
    kernel.running_threads = 0; /* the one that got no robust list has ended */
    EQUAL(CALLS(mmap, segment = mapped_as(0, 2)), 2);
    kernel.allocate.error = ENOMEM;
    REQUIRE(!shmt_ring_open(&segment, -1, 0) && !shmt_ring_open_reader(&segment, 1, 2, 0, -1, 0));
    shmt_segment_unmap(&segment);
}

static void die_with_many_mappings(void) {
    static shmt_segment segments[2002];
    for (int side = 0; side < 2000; side++) segments[side] = mapped_as(side, 2002);
    shmt_segment_unmap(&segments[7]), shmt_segment_unmap(&segments[6]);
    segments[6] = mapped_as(6, 2002), segments[7] = mapped_as(7, 2002);
    EQUAL(kernel.thread.calls, 1);
    EQUAL(CALLS(thread, mapped_as(2000, 2002)), 1);
    EQUAL(CALLS(thread, mapped_as(2001, 2002)), 0);
}

CASE(a_thread_owns_2000_liveness_futexes_and_a_death_marks_them_all) {
    new_segment(MIB);
    in_child(die_with_many_mappings);
    for (int side = 0; side < 2002; side++)
        EQUAL(shmt_liveness_status(&sides[side].liveness), SHMT_PEER_DIED);
}
