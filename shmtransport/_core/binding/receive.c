/* The receiving methods of `Endpoint`.
 *
 * A receive that times out or is interrupted must lose nothing, but what it has read has already
 * left the ring or the socket. Such bytes wait in `pending`, where the next call finds them. A
 * message leaves the endpoint only in `consume`, after the last check for signals.
 */
#include "binding.h"

#include <sys/mman.h>

static shmt_status try_peek(shmt_channel *channel, Operation *operation) {
    return shmt_peek(channel, &operation->length);
}

static shmt_status try_receive(shmt_channel *channel, Operation *operation) {
    return shmt_receive(channel, operation->buffer);
}

static int allocate_pending(Endpoint *self, uint64_t length) {
    if (!(self->pending = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)length))) return -1;
    if (length >= 2 * HUGE_PAGE_BYTES) {
        /* Page faults would cost more than the copy does, so ask for huge pages. */
        uintptr_t start = (uintptr_t)PyBytes_AsString(self->pending), mask = ~(HUGE_PAGE_BYTES - 1);
        uintptr_t first = (start + HUGE_PAGE_BYTES - 1) & mask, end = (start + length) & mask;
        madvise((void *)first, end - first, MADV_HUGEPAGE);
    }
    return 0;
}

static void copy(char *target, const char *source, uint64_t length) {
    PyThreadState *thread = length > SMALL_MESSAGE_BYTES ? PyEval_SaveThread() : NULL;
    if (length) memcpy(target, source, length);
    if (thread) PyEval_RestoreThread(thread);
}

/* Saves what an unfinished `recv_into` has read, because the caller's buffer may be gone by the
 * next call. */
static int move_to_pending(Endpoint *self, const char *start, uint64_t received, uint64_t length) {
    if (allocate_pending(self, length)) {
        shmt_destroy(take_channel(self)); /* closing is better than delivering a damaged message */
        return -1;
    }
    copy(PyBytes_AsString(self->pending), start, received);
    self->has_message = !(self->channel && self->channel->incoming.begun);
    return 0;
}

static int allocate_or_refuse(Endpoint *self, const Py_buffer *target, uint64_t length) {
    if (!allocate_pending(self, length)) return 0;
    if (!target) return -1;
    PyErr_Clear(); /* the size that is needed tells the caller more than a MemoryError */
    return raise_error(self, "buffer-too-small", length);
}

/* Receives a whole message into `target`, if that is given and large enough, or else into
 * `pending`. The caller learns nothing before then, not even the length, because the sender may
 * still abandon the message. With `in_place`, a message that is in the pool stays there. */
static shmt_status fetch_message(Endpoint *self, const Py_buffer *target, Deadline *deadline,
                                 uint64_t *length, bool in_place) {
    while (!self->has_message) {
        Operation peek = {.attempt = try_peek, .interest = SHMT_READABLE, .small = true};
        shmt_status status = run_operation(self, &peek, deadline);
        if (status != SHMT_OK) return status;
        if (check_open(self)) return SHMT_EXCEPTION;

        *length = peek.length;
        if (in_place && self->channel->pool.incoming.block && !self->pending) return SHMT_OK;
        bool direct = !self->pending && target && *length <= (uint64_t)target->len;
        if (!direct && !self->pending && allocate_or_refuse(self, target, *length))
            return SHMT_EXCEPTION;
        Operation receive = {try_receive, SHMT_READABLE, *length <= SMALL_MESSAGE_BYTES,
                             .buffer = direct ? target->buf : PyBytes_AsString(self->pending)};
        status = run_operation(self, &receive, deadline);
        if (status == SHMT_OK) {
            self->has_message = !direct;
            /* Run signal handlers now. If one raised just after we returned, Python would drop the
             * message. */
            if (!PyErr_CheckSignals()) return SHMT_OK;
            status = SHMT_EXCEPTION;
        }
        if (status != SHMT_ABANDONED) {
            bool resumable = status == SHMT_AGAIN || status == SHMT_EXCEPTION;
            if (!direct || !resumable || !is_open(self)) return status;
            uint64_t received = self->channel->incoming.received;
            if (!received && self->channel->incoming.begun) return status;
            return move_to_pending(self, target->buf, received, *length) ? SHMT_EXCEPTION : status;
        }
        Py_CLEAR(self->pending);
        if (PyErr_CheckSignals() || check_open(self)) return SHMT_EXCEPTION;
    }
    *length = (uint64_t)PyBytes_Size(self->pending);
    return SHMT_OK;
}

static int begin_recv(Endpoint *self) {
    if (check_open(self) || (self->receiving && raise_error(self, "busy-receiving", 0))) return -1;
    self->receiving = true;
    return 0;
}

/* Keeps `fileno()` level-triggered. If the channel cannot be armed, it errs towards readable. */
static void update_descriptor(Endpoint *self) {
    if (self->has_message || self->receiving || shmt_arm(self->channel, SHMT_READABLE) != SHMT_OK)
        shmt_set_readable(self->channel);
}

static PyObject *end_recv(Endpoint *self, PyObject *result) {
    self->receiving = false;
    if (!is_open(self))
        Py_CLEAR(self->pending);
    else if (self->polled)
        update_descriptor(self);
    return result;
}

static PyObject *raise_recv_error(Endpoint *self, shmt_status status) {
    if (status == SHMT_AGAIN)
        raise_error(self, "receive-timeout", 0);
    else
        raise_status(self, status);
    return NULL;
}

static PyObject *consume(Endpoint *self, uint64_t length) {
    PyObject *message = self->pending;
    self->pending = NULL;
    self->has_message = false;
    Py_CLEAR(self->unpickled);
    self->messages_received++;
    self->bytes_received += length;
    return message;
}

PyObject *endpoint_recv(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    Deadline deadline;
    if (parse_arguments("recv", NULL, arguments, count, keywords, NULL, &deadline) ||
        begin_recv(self))
        return NULL;
    uint64_t length;
    shmt_status status = fetch_message(self, NULL, &deadline, &length, false);
    return end_recv(self,
                    status == SHMT_OK ? consume(self, length) : raise_recv_error(self, status));
}

static PyObject *unpickle(Endpoint *self) {
    static PyObject *loads;
    if (!loads) {
        PyObject *pickle = PyImport_ImportModule("pickle");
        loads = pickle ? PyObject_GetAttrString(pickle, "loads") : NULL;
        Py_XDECREF(pickle);
        if (!loads) return NULL;
    }
    /* A message with out-of-band buffers starts with a NUL, and a plain pickle never does. */
    if (*PyBytes_AsString(self->pending))
        return PyObject_CallFunctionObjArgs(loads, self->pending, NULL);
    return PyObject_CallMethod((PyObject *)self, "_load", "(N)", block_from_bytes(self->pending));
}

/* The message stays pending after Ctrl-C. It is consumed once its object is returned, or if
 * unpickling raises an ordinary exception. */
static PyObject *receive_object(Endpoint *self, Deadline *deadline) {
    uint64_t length;
    shmt_status status = fetch_message(self, NULL, deadline, &length, false);
    if (status != SHMT_OK) return raise_recv_error(self, status);
    if (!self->unpickled) self->unpickled = unpickle(self);
    if (self->unpickled ? PyErr_CheckSignals() : !PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyObject *object = Py_XNewRef(self->unpickled);
    Py_DECREF(consume(self, length));
    return object;
}

PyObject *endpoint_recv_object(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords) {
    Deadline deadline;
    if (parse_arguments("recv_object", NULL, arguments, count, keywords, NULL, &deadline) ||
        begin_recv(self))
        return NULL;
    return end_recv(self, receive_object(self, &deadline));
}

static PyObject *receive_into(Endpoint *self, const Py_buffer *target, Deadline *deadline) {
    uint64_t length;
    shmt_status status = fetch_message(self, target, deadline, &length, false);
    if (status != SHMT_OK) return raise_recv_error(self, status);
    if (length > (uint64_t)target->len) {
        raise_error(self, "buffer-too-small", length);
        return NULL;
    }
    if (self->pending) {
        copy(target->buf, PyBytes_AsString(self->pending), length);
        if (PyErr_CheckSignals()) return NULL;
    }
    Py_XDECREF(consume(self, length));
    return PyLong_FromUnsignedLongLong(length);
}

PyObject *endpoint_recv_into(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *keywords) {
    PyObject *buffer;
    Deadline deadline;
    Py_buffer target;
    if (parse_arguments("recv_into", "buffer", arguments, count, keywords, &buffer, &deadline) ||
        view_values(buffer, &target, PyBUF_WRITABLE))
        return NULL;
    PyObject *result =
        begin_recv(self) ? NULL : end_recv(self, receive_into(self, &target, &deadline));
    PyBuffer_Release(&target);
    return result;
}

static PyObject *receive_view(Endpoint *self, Deadline *deadline) {
    uint64_t length;
    shmt_status status = fetch_message(self, NULL, deadline, &length, true);
    if (status != SHMT_OK) return raise_recv_error(self, status);
    if (PyErr_CheckSignals() || check_open(self)) return NULL;
    bool copied = self->has_message;
    PyObject *view = copied ? PyMemoryView_FromObject(self->pending)
                            : view_of_lease(self->channel->pool.incoming);
    if (!view) return NULL;
    /* The allocation may have run a finalizer that closed the pipe. */
    if (!copied && is_open(self)) shmt_receive(self->channel, NULL);
    self->views_copied += copied && length;
    Py_XDECREF(consume(self, length));
    return view;
}

PyObject *endpoint_recv_view(Endpoint *self, PyObject *timeout) {
    Deadline deadline;
    if (parse_timeout(timeout, &deadline) || begin_recv(self)) return NULL;
    return end_recv(self, receive_view(self, &deadline));
}

PyObject *endpoint_poll(Endpoint *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    Deadline deadline;
    if (parse_arguments("poll", NULL, arguments, count, keywords, NULL, &deadline) ||
        begin_recv(self))
        return NULL;
    if (!count && !keywords) deadline.timeout = 0;
    uint64_t length;
    /* An event loop's polls do the copying, a step at a time. */
    shmt_status status = fetch_message(self, NULL, &deadline, &length, !self->channel->step_bytes);
    return end_recv(self, status == SHMT_EXCEPTION ? NULL : PyBool_FromLong(status != SHMT_AGAIN));
}

PyObject *endpoint_peek(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    if (begin_recv(self)) return NULL;
    uint64_t length = 0;
    bool is_empty = !self->pending && shmt_peek(self->channel, &length) == SHMT_AGAIN;
    return end_recv(self, is_empty ? Py_NewRef(Py_None) : PyLong_FromUnsignedLongLong(length));
}

PyObject *endpoint_pending_bytes(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromSsize_t(self->pending ? PyBytes_Size(self->pending) : 0);
}

PyObject *endpoint_whole_message(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    return self->has_message && self->pending ? block_from_bytes(self->pending)
                                              : PyBytes_FromString("");
}

PyObject *endpoint_fileno(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    if (check_open(self)) return NULL;
    int descriptor = shmt_descriptor(self->channel);
    if (descriptor < 0) return PyErr_SetFromErrno(PyExc_OSError);
    if (!self->polled) update_descriptor(self);
    self->polled = true;
    return PyLong_FromLong(descriptor);
}
