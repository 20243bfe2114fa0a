/* `Endpoint`, the base class of `Pipe`: opening, closing, and the table of methods. */
#include "binding.h"

#include <unistd.h>

#include "../shm/ring.h"
#include "../socket/stream.h"
#include "../wait.h"

static shmt_channel *open_ring(Mapping *mapping, double busy_poll, int socket, uint64_t limit) {
    if (!mapping->sides) return shmt_ring_open(&mapping->segment, socket, limit);
    return shmt_ring_open_reader(&mapping->segment, mapping->side, mapping->sides,
                                 (int64_t)(busy_poll * SHMT_SECOND), socket, limit);
}

/* A socket's `detach` is written in Python, so Ctrl-C can drop the number that it returns. */
static int take_descriptor(PyObject *sock) {
    int socket = PyObject_AsFileDescriptor(sock);
    PyObject *number = socket < 0 ? NULL : PyObject_CallMethod(sock, "detach", NULL);
    Py_XDECREF(number);
    if (number || socket < 0) return socket;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyObject_AsFileDescriptor(sock) < 0) close(socket);
    PyErr_Restore(type, value, traceback);
    return -1;
}

static int endpoint_init(Endpoint *self, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *sock, *mapping;
    int tcp, sealed = 0;
    unsigned long long limit;
    double busy_poll = 0;
    if (!PyArg_ParseTuple(arguments, "OpOK|dp", &sock, &tcp, &mapping, &limit, &busy_poll, &sealed))
        return -1;
    bool shared = PyObject_TypeCheck(mapping, mapping_type) && ((Mapping *)mapping)->segment.base;
    if (self->channel || (!shared && mapping != Py_None)) {
        PyErr_SetString(PyExc_TypeError, "pipes come from connect() and accept()");
        return -1;
    }
    int socket = take_descriptor(sock);
    if (socket < 0) return -1;
    self->channel = shared ? open_ring((Mapping *)mapping, busy_poll, socket, limit)
                           : shmt_stream_open(socket, tcp, limit);
    if (self->channel) self->channel->pool.sealed = sealed;
    if (self->channel) return 0;
    PyErr_SetFromErrno(PyExc_OSError);
    close(socket);
    return -1;
}

void endpoint_dealloc(Endpoint *self) {
    if (self->channel) shmt_destroy(self->channel);
    if (self->closing) shmt_destroy(self->closing);
    Py_XDECREF(self->pending);
    Py_XDECREF(self->unpickled);
    free_instance((PyObject *)self);
}

static void pause_without_gil(int64_t nanoseconds) {
    struct timespec pause = shmt_timespec(nanoseconds);
    Py_BEGIN_ALLOW_THREADS;
    nanosleep(&pause, NULL);
    Py_END_ALLOW_THREADS;
}

shmt_channel *take_channel(Endpoint *self) {
    shmt_channel *channel = self->channel;
    self->channel = NULL;
    if (!self->receiving) Py_CLEAR(self->pending);
    while (!channel->forked && atomic_load(&self->users)) pause_without_gil(SHMT_MILLISECOND);
    return channel;
}

/* Polls `shmt_finish` until it is done or the deadline passes, and then destroys the channel. If a
 * signal handler raises, or it may not wait, it keeps the channel in `closing`, so that a later
 * close can resume. */
static shmt_status finish(Endpoint *self, Deadline *deadline, bool waits, PyObject **wait_logger) {
    for (int64_t began = shmt_now(); self->closing;) {
        int64_t now = shmt_now(), pause = SHMT_MILLISECOND + (now - began) / 100;
        bool last_try = now >= deadline_time(deadline, now);
        shmt_status status = shmt_finish(self->closing, last_try);
        if (status != SHMT_AGAIN || last_try) {
            shmt_destroy(self->closing);
            self->closing = NULL;
            return status;
        }
        if (!waits) return SHMT_AGAIN;
        pause_without_gil(pause < SHMT_CHECK_INTERVAL ? pause : SHMT_CHECK_INTERVAL);
        if (PyErr_CheckSignals() || log_wait(self, wait_logger)) return SHMT_EXCEPTION;
    }
    return SHMT_OK;
}

PyObject *endpoint_close(Endpoint *self, PyObject *arguments) {
    PyObject *timeout, *wait_logger = NULL;
    int finished, waits = true;
    Deadline deadline;
    if (!PyArg_ParseTuple(arguments, "Op|p", &timeout, &finished, &waits) ||
        parse_timeout(timeout, &deadline))
        return NULL;
    if (self->channel) {
        self->closing = take_channel(self);
        self->closing->failed = !finished;
    }
    shmt_status status = finish(self, &deadline, waits, &wait_logger);
    Py_XDECREF(wait_logger);
    if (status == SHMT_EXCEPTION) return NULL;
    if (status == SHMT_OK || self->closing || self->end_reported) Py_RETURN_NONE;
    const char *problem = status == SHMT_CORRUPT ? "corrupt" : "unread";
    raise_error(self, status == SHMT_AGAIN ? "close-timeout" : problem, 0);
    return NULL;
}

PyObject *endpoint_abort(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    if (self->channel) self->closing = take_channel(self);
    if (self->closing) shmt_destroy(self->closing);
    self->closing = NULL;
    Py_RETURN_NONE;
}

static PyObject *endpoint_is_closed(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    shmt_channel *channel = self->channel ? self->channel : self->closing;
    return PyBool_FromLong(!channel || channel->forked);
}

static PyObject *endpoint_detach(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    if (check_open(self)) return NULL;
    if (self->sending || self->receiving || self->pending) {
        raise_error(self, self->sending ? "busy-sending" : "busy-receiving", 0);
        return NULL;
    }
    PyObject *address = PyLong_FromVoidPtr(self->channel);
    if (address) self->channel = NULL;
    return address;
}

PyObject *endpoint_counters(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    typedef unsigned long long K;
    return Py_BuildValue("KKKKK", (K)self->messages_sent, (K)self->bytes_sent,
                         (K)self->messages_received, (K)self->bytes_received,
                         (K)self->views_copied);
}

PyObject *endpoint_progress(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    return check_open(self) ? NULL : PyLong_FromUnsignedLongLong(self->channel->bytes_out);
}

/* `_native.pyi` repeats these docstrings for editors. */
static const char send_doc[] =
    "send($self, /, buffer, timeout=None)\n--\n\n"
    "Send a contiguous buffer as one message.\n\n"
    "Waits up to `timeout` seconds, or for ever if it is None, for the peer to make space.\n"
    "After TimeoutError, or Ctrl-C while it waits, the message is never delivered and the\n"
    "pipe stays usable. Threads that send at once take turns, within their timeouts.\n\n"
    "Raises MessageTooLargeError above `max_message_bytes`, TypeError if the buffer holds\n"
    "objects or pointers, BusyError in a signal handler that interrupted a send,\n"
    "PeerClosedError or PeerDiedError if the peer is gone, ClosedError if this end is closed,\n"
    "and ProtocolError if the pipe is corrupt.";

static const char recv_doc[] =
    "recv($self, /, timeout=None)\n--\n\n"
    "Return the next message as bytes.\n\n"
    "Waits up to `timeout` seconds, or for ever if it is None. TimeoutError and Ctrl-C lose\n"
    "nothing: the next call gets the same message.\n\n"
    "Raises PeerClosedError or PeerDiedError after the last message of a peer that is gone,\n"
    "BusyError if another call is receiving, ClosedError if this end is closed, and\n"
    "ProtocolError if the pipe is corrupt.";

static const char recv_into_doc[] =
    "recv_into($self, /, buffer, timeout=None)\n--\n\n"
    "Copy the next message into a writable, contiguous buffer, and return its length.\n\n"
    "The rest of the buffer may be overwritten. `timeout`, Ctrl-C and the errors are as for\n"
    "`recv`. It also raises TypeError if the buffer holds objects or pointers, and\n"
    "BufferTooSmallError, which has the size in `needed` and keeps the message. If memory is\n"
    "too short to keep a partly received message, the pipe closes and raises MemoryError.";

static const char poll_doc[] =
    "poll($self, /, timeout=0)\n--\n\n"
    "Return whether a receive would return or raise without waiting.\n\n"
    "Waits up to `timeout` seconds, or for ever if it is None, and then returns False. It\n"
    "reads a message from `send` into this process's memory, and Ctrl-C loses nothing. Raises\n"
    "BusyError if another call is receiving, and ClosedError if this end is closed.";

static const char fileno_doc[] =
    "fileno($self, /)\n--\n\n"
    "Return a descriptor to select for reading, which the pipe owns.\n\n"
    "It is level-triggered, and may be ready early, so follow it with `poll`. This call never\n"
    "waits. Raises ClosedError if this end is closed, and OSError if no descriptor is free.";

static PyMethodDef methods[] = {
    METHOD("send", endpoint_send, FAST, send_doc),
    METHOD("recv", endpoint_recv, FAST, recv_doc),
    METHOD("recv_into", endpoint_recv_into, FAST, recv_into_doc),
    METHOD("poll", endpoint_poll, FAST, poll_doc),
    METHOD("fileno", endpoint_fileno, METH_NOARGS, fileno_doc),
    METHOD("_send_parts", endpoint_send_parts, FAST, NULL),
    METHOD("_offer", endpoint_offer, FAST, NULL),
    METHOD("_recv_object", endpoint_recv_object, FAST, NULL),
    METHOD("_recv_view", endpoint_recv_view, METH_O, NULL),
    METHOD("_pass_slot", endpoint_pass_slot, METH_VARARGS, NULL),
    METHOD("_send_slot", endpoint_send_slot, METH_VARARGS, NULL),
    METHOD("_await_reader", endpoint_await_reader, METH_VARARGS, NULL),
    METHOD("_peek", endpoint_peek, METH_NOARGS, NULL),
    METHOD("_whole_message", endpoint_whole_message, METH_NOARGS, NULL),
    METHOD("_pending_bytes", endpoint_pending_bytes, METH_NOARGS, NULL),
    METHOD("_join_loop", endpoint_join_loop, METH_NOARGS, NULL),
    METHOD("_spin", endpoint_spin, METH_O, NULL),
    METHOD("_arm", endpoint_arm, METH_O, NULL),
    METHOD("_abandon", endpoint_abandon, METH_NOARGS, NULL),
    METHOD("_close", endpoint_close, METH_VARARGS, NULL),
    METHOD("_is_closed", endpoint_is_closed, METH_NOARGS, NULL),
    METHOD("_abort", endpoint_abort, METH_NOARGS, NULL),
    METHOD("_detach", endpoint_detach, METH_NOARGS, NULL),
    METHOD("_counters", endpoint_counters, METH_NOARGS, NULL),
    METHOD("_progress", endpoint_progress, METH_NOARGS, NULL),
    {0},
};

PyType_Spec endpoint_spec =
    TYPE_SPEC("Endpoint", sizeof(Endpoint), Py_TPFLAGS_BASETYPE, SLOT(Py_tp_new, PyType_GenericNew),
              SLOT(Py_tp_init, endpoint_init), SLOT(Py_tp_dealloc, endpoint_dealloc),
              SLOT(Py_tp_methods, methods));
