/* The `Poller` type. poller.h explains active and parked pipes. */
#include "poller.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "../parts.h"
#include "../registry.h"
#include "../wait.h"

/* A ring is parked once it has been quiet for this long. */
#define PARK_AFTER (200 * SHMT_MICROSECOND)
/* While rings are busy, epoll is still checked this often, so that parked pipes are not starved. */
#define EPOLL_INTERVAL (20 * SHMT_MICROSECOND)
/* The limits on what one pipe may deliver at a time. They are more than a small ring or a unix
 * socket holds, so a batch empties those. */
#define BATCH_MESSAGES 1024
#define BATCH_BYTES (1 << 20)

static bool is_ready(const PollEntry *entry) {
    const Endpoint *pipe = entry->pipe;
    return !is_open(pipe) || (pipe->has_message && (entry->interests & SHMT_READABLE)) ||
           shmt_is_ready(pipe->channel, entry->interests);
}

static void activate(Poller *self, PollEntry *entry) {
    if (entry->active) return;
    entry->active = true;
    entry->next_active = self->active;
    self->active = entry;
}

/* Asks for an epoll event when the pipe is ready. Returns false if it has to stay active. */
static bool park(Poller *self, PollEntry *entry) {
    shmt_channel *channel = entry->channel;
    /* A ring's wake-up bytes stay unread while it is active, so it has to be edge-triggered. */
    uint32_t events = channel->ops->request_wakeup(channel, entry->interests) |
                      (channel->ops->in_memory ? EPOLLET : 0);
    if (events != entry->events && epoll_ctl(self->epoll_fd, EPOLL_CTL_MOD, channel->socket,
                                             &(struct epoll_event){events, {.ptr = entry}}))
        return false;
    entry->events = events;
    return !is_ready(entry);
}

static bool poll_epoll(Poller *self, int milliseconds) {
    self->event_count = epoll_wait(self->epoll_fd, self->events, MAX_EVENTS, milliseconds);
    return self->event_count != 0;
}

/* Activates the pipes that epoll reported. Returns whether `wake` was called or a signal came. */
static bool take_events(Poller *self) {
    bool interrupted = self->event_count < 0;
    for (int index = 0; index < self->event_count; index++) {
        PollEntry *entry = self->events[index].data.ptr;
        if (entry) {
            entry->has_event = true;
            activate(self, entry);
        } else {
            interrupted = eventfd_read(self->wakeup_fd, &(eventfd_t){0}) == 0;
            self->woken = true;
        }
    }
    self->event_count = 0;
    return interrupted;
}

/* Lists the active pipes that are ready, and parks those that have been quiet since `quiet`. */
static int list_ready(Poller *self, PyObject *ready, int64_t now, int64_t quiet) {
    for (PollEntry **link = &self->active, *entry; (entry = *link);) {
        bool is_due = entry->has_event || is_ready(entry);
        if (!is_due && (entry->last_ready < quiet || !entry->channel->ops->in_memory)) {
            if (park(self, entry)) {
                entry->active = false;
                *link = entry->next_active;
                continue;
            }
            is_due = true;
        }
        if (is_due) {
            if (PyList_Append(ready, (PyObject *)entry->pipe)) return -1;
            entry->has_event = false;
            entry->last_ready = now;
        }
        link = &entry->next_active;
    }
    return 0;
}

static bool any_active_is_ready(void *poller) {
    for (PollEntry *entry = ((Poller *)poller)->active; entry; entry = entry->next_active)
        if (shmt_is_ready(entry->channel, entry->interests)) return true;
    return false;
}

static bool anything_happened(void *poller) {
    return any_active_is_ready(poller) || poll_epoll(poller, 0);
}

/* Keeps other threads from destroying the active channels while we poll them without the GIL. */
static void add_users(Poller *self, int change) {
    for (PollEntry *entry = self->active; entry; entry = entry->next_active)
        atomic_fetch_add(&entry->pipe->users, change);
}

/* Returns false if the active rings stayed quiet. */
static bool spin_or_yield(Poller *self, int64_t until) {
    if (shmt_spin(&self->backoff, any_active_is_ready, self)) return true;
    bool happened;
    add_users(self, 1);
    Py_BEGIN_ALLOW_THREADS;
    happened = shmt_busy_wait(&self->busy_poll, &self->backoff, anything_happened, self, until);
    add_users(self, -1);
    Py_END_ALLOW_THREADS;
    return happened;
}

static void sleep_until(Poller *self, int64_t until) {
    int64_t left = until - shmt_now();
    int milliseconds = left > 0 ? (int)shmt_min((left - 1) / SHMT_MILLISECOND + 1, INT_MAX) : 0;
    Py_BEGIN_ALLOW_THREADS;
    poll_epoll(self, milliseconds);
    Py_END_ALLOW_THREADS;
}

/* Fills `ready`. It stays empty after a timeout, a signal or `wake`. */
static int wait_for_ready(Poller *self, PyObject *ready, Deadline *deadline) {
    for (bool park_all = false;;) {
        int64_t now = shmt_now(), until = deadline_time(deadline, now);
        if (self->active && !self->event_count && now - self->last_epoll > EPOLL_INTERVAL) {
            poll_epoll(self, 0);
            self->last_epoll = now;
        }
        bool interrupted = take_events(self);
        if (list_ready(self, ready, now, park_all ? INT64_MAX : now - PARK_AFTER)) return -1;
        if (interrupted || PyList_Size(ready) || (park_all && now >= until)) return 0;
        if (self->active) {
            park_all = !spin_or_yield(self, until);
        } else {
            sleep_until(self, until);
            shmt_update_busy_poll(&self->busy_poll, self->event_count > 0);
            self->last_epoll = shmt_now();
            park_all = true;
        }
    }
}

static int check_usable(Poller *self) {
    if (self->epoll_fd >= 0 && !self->waiting) return 0;
    PyErr_SetString(PyExc_ValueError, "the poller is closed, or another thread waits on it");
    return -1;
}

static PyObject *poller_wait(Poller *self, PyObject *timeout) {
    Deadline deadline;
    if (check_usable(self) || parse_timeout(timeout, &deadline)) return NULL;
    PyObject *ready = PyList_New(0);
    self->waiting = true;
    if (ready && wait_for_ready(self, ready, &deadline)) Py_CLEAR(ready);
    self->waiting = false;
    return ready;
}

PollEntry *find_entry(Poller *self, PyObject *pipe) {
    PyObject *address = PyDict_GetItem(self->pipes, pipe);
    return address ? PyLong_AsVoidPtr(address) : NULL;
}

/* Appends (pipe, result). Steals the reference to `result`. */
static int add_result(PyObject *results, const PollEntry *entry, PyObject *result) {
    PyObject *pair = PyTuple_Pack(2, entry->pipe, result);
    /* Otherwise a busy store's batches would set off full collections of its whole process. */
    if (pair && PyBytes_CheckExact(result)) PyObject_GC_UnTrack(pair);
    int failed = !pair || PyList_Append(results, pair);
    Py_XDECREF(pair);
    Py_DECREF(result);
    return -failed;
}

static PyObject *take_exception(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* Returns the next whole message, None, or NULL with an exception set. */
static PyObject *next_message(Endpoint *pipe) {
    /* `poll` would find that out too, but only after giving the GIL away. */
    if (is_open(pipe) && !pipe->pending && shmt_peek(pipe->channel, &(uint64_t){0}) == SHMT_AGAIN)
        Py_RETURN_NONE;
    PyObject *whole = endpoint_poll(pipe, NULL, 0, NULL);
    if (!whole) return NULL;
    bool is_whole = whole == Py_True;
    Py_DECREF(whole);
    return is_whole ? endpoint_recv(pipe, NULL, 0, NULL) : Py_NewRef(Py_None);
}

static int receive_batch(PollEntry *entry, PyObject *results) {
    if ((entry->interests & SHMT_WRITABLE) && add_result(results, entry, Py_NewRef(Py_None)))
        return -1;
    if (!(entry->interests & SHMT_READABLE)) return 0;
    if (is_open(entry->pipe)) entry->channel->drains = true;
    for (Py_ssize_t count = 0, bytes = 0; count < BATCH_MESSAGES && bytes < BATCH_BYTES; count++) {
        PyObject *message = next_message(entry->pipe);
        if (!message) return add_result(results, entry, take_exception());
        if (message == Py_None) {
            Py_DECREF(message);
            break;
        }
        if (count) bytes += PyBytes_Size(message); /* most of the first may have arrived earlier */
        if (add_result(results, entry, message)) return -1;
    }
    return 0;
}

/* Receives a batch from each pipe in `ready`, and returns the results. Steals that reference. */
static PyObject *receive_from(Poller *self, PyObject *ready) {
    if (!ready || !PyList_Size(ready)) return ready;
    PyObject *results = PyList_New(0);
    self->waiting = true;
    /* Backwards, because the pipe that became active first is the last in the list. */
    for (Py_ssize_t index = PyList_Size(ready); results && index--;)
        if (receive_batch(find_entry(self, PyList_GetItem(ready, index)), results))
            Py_CLEAR(results);
    self->waiting = false;
    Py_DECREF(ready);
    return results;
}

PyObject *poller_gather(Poller *self, PyObject *timeout) {
    return receive_from(self, poller_wait(self, timeout));
}

PyObject *poller_sweep(Poller *self, PyObject *Py_UNUSED(ignored)) {
    if (check_usable(self)) return NULL;
    bool more = true;
    for (Py_ssize_t left = PyDict_Size(self->pipes); more && left >= 0; left -= MAX_EVENTS) {
        poll_epoll(self, 0);
        more = self->event_count == MAX_EVENTS;
        take_events(self);
    }
    int64_t now = self->last_epoll = shmt_now();
    PyObject *ready = PyList_New(0);
    if (ready && list_ready(self, ready, now, now - PARK_AFTER)) Py_CLEAR(ready);
    return receive_from(self, ready);
}

static PollEntry *add_entry(Poller *self, Endpoint *pipe) {
    PollEntry *entry = calloc(1, sizeof *entry);
    PyObject *address = entry ? PyLong_FromVoidPtr(entry) : PyErr_NoMemory();
    bool failed = !address || PyDict_SetItem(self->pipes, (PyObject *)pipe, address);
    Py_XDECREF(address);
    /* epoll always reports a hang-up. If it kept doing so, a ring would never get to `park`. */
    uint32_t events = pipe->channel->ops->in_memory ? EPOLLET : 0;
    if (!failed && epoll_ctl(self->epoll_fd, EPOLL_CTL_ADD, pipe->channel->socket,
                             &(struct epoll_event){events, {.ptr = entry}})) {
        int error = errno;
        PyDict_DelItem(self->pipes, (PyObject *)pipe);
        errno = error;
        failed = !PyErr_SetFromErrno(PyExc_OSError);
    }
    if (failed) {
        free(entry);
        return NULL;
    }
    entry->pipe = pipe;
    entry->channel = pipe->channel;
    return entry;
}

static PyObject *poller_watch(Poller *self, PyObject *arguments) {
    Endpoint *pipe;
    int reading, writing;
    if (!PyArg_ParseTuple(arguments, "O!pp", endpoint_type, &pipe, &reading, &writing) ||
        check_usable(self) || check_open(pipe))
        return NULL;
    PollEntry *entry = find_entry(self, (PyObject *)pipe);
    if (!entry && !(entry = add_entry(self, pipe))) return NULL;
    entry->interests = (reading ? SHMT_READABLE : 0) | (writing ? SHMT_WRITABLE : 0);
    activate(self, entry);
    Py_RETURN_NONE;
}

static PyObject *poller_forget(Poller *self, PyObject *pipe) {
    if (check_usable(self)) return NULL;
    PollEntry *entry = find_entry(self, pipe);
    if (!entry) Py_RETURN_NONE;
    if (is_open(entry->pipe))
        epoll_ctl(self->epoll_fd, EPOLL_CTL_DEL, entry->channel->socket, NULL);
    PollEntry **link = &self->active;
    while (*link && *link != entry) link = &(*link)->next_active;
    if (*link) *link = entry->next_active;
    free(entry);
    return PyDict_DelItem(self->pipes, pipe) ? NULL : Py_NewRef(Py_None);
}

static PyObject *poller_wake(Poller *self, PyObject *Py_UNUSED(ignored)) {
    if (self->wakeup_fd >= 0) eventfd_write(self->wakeup_fd, 1);
    Py_RETURN_NONE;
}

static void release(Poller *self) {
    shmt_close_descriptor(&self->epoll_fd);
    shmt_close_descriptor(&self->wakeup_fd);
    self->active = NULL;
    PyObject *address;
    for (Py_ssize_t at = 0; self->pipes && PyDict_Next(self->pipes, &at, NULL, &address);)
        free(PyLong_AsVoidPtr(address));
    Py_CLEAR(self->pipes);
}

static PyObject *poller_close(Poller *self, PyObject *Py_UNUSED(ignored)) {
    if (self->epoll_fd >= 0 && check_usable(self)) return NULL;
    release(self);
    Py_RETURN_NONE;
}

static void poller_dealloc(Poller *self) {
    release(self);
    free_instance((PyObject *)self);
}

static PyObject *poller_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Poller *self = (Poller *)PyType_GenericNew(type, arguments, keywords);
    if (!self) return NULL;
    self->wakeup_fd = -1;
    if ((self->epoll_fd = shmt_above_stdio(epoll_create1(EPOLL_CLOEXEC))) < 0 ||
        (self->wakeup_fd = shmt_above_stdio(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) < 0 ||
        epoll_ctl(self->epoll_fd, EPOLL_CTL_ADD, self->wakeup_fd,
                  &(struct epoll_event){.events = EPOLLIN}))
        PyErr_SetFromErrno(PyExc_OSError);
    else
        self->pipes = PyDict_New();
    if (!self->pipes) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    METHOD("watch", poller_watch, METH_VARARGS, NULL),
    METHOD("forget", poller_forget, METH_O, NULL),
    METHOD("wait", poller_wait, METH_O, NULL),
    METHOD("gather", poller_gather, METH_O, NULL),
    METHOD("sweep", poller_sweep, METH_NOARGS, NULL),
    METHOD("serve_store", store_serve, METH_VARARGS, NULL),
    METHOD("wake", poller_wake, METH_NOARGS, NULL),
    METHOD("close", poller_close, METH_NOARGS, NULL),
    {0},
};

PyType_Spec poller_spec =
    TYPE_SPEC("Poller", sizeof(Poller), 0, SLOT(Py_tp_new, poller_new),
              SLOT(Py_tp_dealloc, poller_dealloc), SLOT(Py_tp_methods, methods));
