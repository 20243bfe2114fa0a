/* The sending methods of `Endpoint` and `Fanout`, and the turns that sending threads take.
 *
 * The GIL guards the turn, so a lone sender takes no lock. A new send may overtake the oldest
 * waiter until that has woken and found the turn taken. Strict order would cost a switch of threads
 * for each small message, and no order would let one thread keep the turn for ever.
 */
#include "binding.h"

#include "../shm/ring.h"
#include "../wait.h"

typedef struct Waiter {
    struct Waiter *next;
    pthread_t thread;
    bool overtaken;
    _Atomic uint32_t futex;
} Waiter;

static void wake_next_sender(Endpoint *self) {
    if (self->waiters && !self->sending) shmt_futex_wake(&self->waiters->futex);
}

/* Returns SHMT_OK once this thread may send, or SHMT_AGAIN after the deadline. */
static shmt_status await_turn(Endpoint *self, Deadline *deadline) {
    /* A signal handler cannot wait for the send that it interrupted, nor can a finalizer wait for
     * a daemon thread that the interpreter's exit has stopped. */
    if (!Py_IsInitialized()) self->waiters = NULL;
    if (self->sending && (pthread_equal(self->sender, pthread_self()) || !Py_IsInitialized())) {
        raise_error(self, "busy-sending", 0);
        return SHMT_EXCEPTION;
    }
    if (!self->sending && !(self->waiters && self->waiters->overtaken)) return SHMT_OK;

    Waiter waiter = {.thread = pthread_self()}, **link = &self->waiters;
    while (*link) link = &(*link)->next;
    *link = &waiter;
    shmt_status status = SHMT_OK;
    /* Threads are compared, so that a signal handler does not wait behind its own thread. */
    while (!status && (self->sending || !pthread_equal(self->waiters->thread, waiter.thread))) {
        int64_t now = shmt_now(), until = deadline_time(deadline, now);
        if (now >= until) {
            status = SHMT_AGAIN;
            break;
        }
        if (until > now + SHMT_CHECK_INTERVAL) until = now + SHMT_CHECK_INTERVAL;
        uint32_t seen = waiter.futex;
        Py_BEGIN_ALLOW_THREADS;
        shmt_futex_wait(&waiter.futex, seen, until);
        Py_END_ALLOW_THREADS;
        waiter.overtaken = true;
        if (PyErr_CheckSignals() || check_open(self)) status = SHMT_EXCEPTION;
    }
    for (link = &self->waiters; *link != &waiter;) link = &(*link)->next;
    *link = waiter.next;
    if (status) wake_next_sender(self);
    return status;
}

/* Runs a sending operation in this thread's turn. Unless it is `resumable`, what it leaves
 * unfinished is abandoned. A resumable one takes no turns, because the next send would continue its
 * message. */
static inline shmt_status run_in_turn(Endpoint *self, Operation *operation, Deadline *deadline,
                                      bool resumable) {
    if (resumable ? check_can_send(self) : check_open(self)) return SHMT_EXCEPTION;
    shmt_status status = SHMT_OK;
    if (!resumable && (self->sending || self->waiters)) status = await_turn(self, deadline);
    if (status != SHMT_OK) return status;

    PyObject *wait_logger = NULL;
    operation->wait_logger = resumable ? NULL : &wait_logger;
    self->sending = true;
    self->sender = pthread_self();
    status = run_operation(self, operation, deadline);
    if (status != SHMT_OK && !resumable && self->channel) shmt_abandon(self->channel);
    Py_XDECREF(wait_logger);
    self->sending = false;
    wake_next_sender(self);
    return status;
}

static shmt_status try_send(shmt_channel *channel, Operation *operation) {
    return shmt_send(channel, operation->parts, operation->count);
}

/* Counts a message that was sent, or raises why it was not. */
static int end_send(Endpoint *self, shmt_status status, uint64_t length) {
    if (status == SHMT_OK) {
        self->messages_sent++;
        self->bytes_sent += length;
        return 0;
    }
    if (status == SHMT_AGAIN) return raise_error(self, "send-timeout", length);
    if (status == SHMT_TOO_LARGE) return raise_error(self, "too-large", length);
    raise_status(self, status);
    return -1;
}

/* What happens to a message that is unfinished at the deadline. `send` abandons it and raises;
 * `_offer` keeps it and returns False. */
typedef enum { ABANDON, KEEP } Unfinished;

static PyObject *send_message(Endpoint *self, const shmt_part *parts, size_t count, uint64_t length,
                              Deadline *deadline, Unfinished unfinished) {
    Operation operation = {try_send, SHMT_WRITABLE, length <= SMALL_MESSAGE_BYTES, .parts = parts,
                           .count = count};
    shmt_status status = run_in_turn(self, &operation, deadline, unfinished == KEEP);
    if (unfinished == KEEP && status == SHMT_AGAIN) Py_RETURN_FALSE;
    if (end_send(self, status, length)) return NULL;
    return Py_NewRef(unfinished == KEEP ? Py_True : Py_None);
}

PyObject *endpoint_send(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    PyObject *buffer;
    Deadline deadline;
    Py_buffer view;
    if (parse_arguments("send", "buffer", arguments, count, keywords, &buffer, &deadline) ||
        view_values(buffer, &view, PyBUF_SIMPLE))
        return NULL;
    shmt_part part = {view.buf, (size_t)view.len};
    PyObject *result = send_message(self, &part, 1, part.length, &deadline, ABANDON);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *send_buffers(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                              PyObject *keywords, Unfinished unfinished) {
    PyObject *buffers;
    Deadline deadline;
    if (parse_arguments("_send_parts", "buffers", arguments, count, keywords, &buffers, &deadline))
        return NULL;
    Py_ssize_t wanted = PyTuple_Size(buffers), viewed = 0;
    if (wanted < 0) return NULL;

    PyObject *result = NULL;
    Py_buffer *views = PyMem_Calloc((size_t)wanted, sizeof *views);
    shmt_part *parts = PyMem_Calloc((size_t)wanted, sizeof *parts);
    if (views && parts) {
        uint64_t length = 0;
        for (; viewed < wanted; viewed++) {
            Py_buffer *view = &views[viewed];
            if (PyObject_GetBuffer(PyTuple_GetItem(buffers, viewed), view, PyBUF_SIMPLE)) break;
            parts[viewed] = (shmt_part){view->buf, (size_t)view->len};
            length += (size_t)view->len;
        }
        if (viewed == wanted)
            result = send_message(self, parts, (size_t)wanted, length, &deadline, unfinished);
    } else {
        PyErr_NoMemory();
    }
    while (viewed) PyBuffer_Release(&views[--viewed]);
    PyMem_Free(views);
    PyMem_Free(parts);
    return result;
}

PyObject *endpoint_send_parts(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                              PyObject *keywords) {
    return send_buffers(self, arguments, count, keywords, ABANDON);
}

PyObject *endpoint_offer(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                         PyObject *keywords) {
    return send_buffers(self, arguments, count, keywords, KEEP);
}

/* The steps of `reserve`. They are only for a pipe that has a ring. */

PyObject *endpoint_pass_slot(Endpoint *self, PyObject *arguments) {
    Slot *slot;
    unsigned char index;
    if (!PyArg_ParseTuple(arguments, "O!b", slot_type, &slot, &index) || check_open(self))
        return NULL;
    if (shmt_pool_pass(self->channel->socket, index, slot->descriptor)) Py_RETURN_NONE;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static shmt_status try_send_reference(shmt_channel *channel, Operation *operation) {
    return shmt_ring_send_reference(channel, operation->reference);
}

PyObject *endpoint_send_slot(Endpoint *self, PyObject *arguments) {
    Slot *slot;
    unsigned char index;
    PyObject *timeout;
    Deadline deadline;
    if (!PyArg_ParseTuple(arguments, "O!bO", slot_type, &slot, &index, &timeout) ||
        parse_timeout(timeout, &deadline))
        return NULL;
    /* Tickets are far apart, so that a damaged header does not hand a segment back. */
    shmt_reference reference = {index, slot->ticket + 0x9e3779b97f4a7c15u, slot->length, 0};
    reference.checksum = reference.ticket + reference.length + slot->block->segment->nonce[0];
    Operation operation = {try_send_reference, SHMT_WRITABLE, true, .reference = &reference};
    if (end_send(self, run_in_turn(self, &operation, &deadline, false), slot->length)) return NULL;
    slot->ticket = reference.ticket;
    Py_RETURN_NONE;
}

static shmt_status try_await_reader(shmt_channel *channel, Operation *operation) {
    return shmt_ring_await_reader(channel, operation->length);
}

PyObject *endpoint_await_reader(Endpoint *self, PyObject *arguments) {
    unsigned char max_unread;
    PyObject *timeout;
    Deadline deadline;
    if (!PyArg_ParseTuple(arguments, "bO", &max_unread, &timeout) ||
        parse_timeout(timeout, &deadline))
        return NULL;
    Operation operation = {try_await_reader, SHMT_WRITABLE, true, .length = max_unread};
    shmt_status status = run_in_turn(self, &operation, &deadline, false);
    return status == SHMT_EXCEPTION ? NULL : PyBool_FromLong(status != SHMT_AGAIN);
}
