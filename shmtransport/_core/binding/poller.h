/* `Poller`: one thread's wait on many pipes.
 *
 * A pipe is active or parked. Rings that have just had traffic are active, and are polled in
 * memory, so that their peers make no system call. The other pipes are parked in one epoll set, so
 * that idle ones cost nothing. Every function needs the GIL.
 */
#ifndef SHMT_BINDING_POLLER_H
#define SHMT_BINDING_POLLER_H

#include "binding.h"

#include <sys/epoll.h>

#include "../wait.h"

#define MAX_EVENTS 256

/* One watched pipe. */
typedef struct PollEntry {
    Endpoint *pipe;        /* `pipes` holds the reference */
    shmt_channel *channel; /* for use without the GIL, while we count among the pipe's `users` */
    unsigned interests;
    uint32_t events;        /* those registered with epoll */
    bool active, has_event; /* `has_event`: epoll has reported the pipe */
    int64_t last_ready;
    struct PollEntry *next_active;
} PollEntry;

typedef struct {
    PyObject_HEAD
    PyObject *pipes; /* dict: pipe -> the address of its entry */
    PollEntry *active;
    int epoll_fd, wakeup_fd;
    bool waiting, woken; /* a call is running; a `wake` has been seen */
    int64_t last_epoll;  /* when epoll was last checked */
    shmt_backoff backoff;
    shmt_busy_poll busy_poll;
    int event_count;
    struct epoll_event events[MAX_EVENTS];
} Poller;

/* Returns the pipe's entry, or NULL, with no exception, if it is not watched. */
PollEntry *find_entry(Poller *, PyObject *pipe);

/* Waits without the GIL until some pipe is ready, and returns a list of (pipe, result). A result is
 * a message, an exception, or None if the pipe may be writable. */
PyObject *poller_gather(Poller *, PyObject *timeout);
/* Like `poller_gather`, but checks every pipe, and does not wait. */
PyObject *poller_sweep(Poller *, PyObject *unused);

/* Returns the pipe (part 0) or the result (part 1) at that index of such a list. */
static inline PyObject *event_part(PyObject *events, Py_ssize_t index, Py_ssize_t part) {
    return PyTuple_GetItem(PyList_GetItem(events, index), part);
}

/* `order_requests`, in store_order.c, for callers in C and in Python. */
PyObject *order_events(PyObject *early, uint64_t swept_at, PyObject *late);
PyObject *store_order(PyObject *, PyObject *arguments);

/* `Poller.serve_store`, in store.c: runs simple requests, and returns the rest. */
PyObject *store_serve(Poller *, PyObject *arguments);

/* `post_to_store`, in store.c: sends a small request at once, or returns False. It keeps the GIL,
 * so threads need no lock around it. */
PyObject *store_post(PyObject *, PyObject *const *, Py_ssize_t);

#endif
