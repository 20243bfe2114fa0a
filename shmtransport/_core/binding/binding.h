/* What the files of the Python extension share. The extension adds blocking, deadlines, signal
 * handling and checks against misuse to the core's non-blocking channels. `_native.pyi` describes
 * what Python sees.
 *
 * Every function here must be called with the GIL, and those that wait release it. One that returns
 * an int follows the C API: 0, or -1 with an exception set. One that returns a `shmt_status` gives
 * SHMT_EXCEPTION when it has set an exception.
 */
#ifndef SHMT_BINDING_H
#define SHMT_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "../channel.h"
#include "../shm/segment.h"

/* From 3.12 on, Python's own versions of these add no reference, even under the stable ABI of 3.11,
 * where these objects are not immortal. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)

/* Up to this size, a copy takes less time than it takes to hand the GIL to another thread. */
#define SMALL_MESSAGE_BYTES (64 * 1024)

/* An `Endpoint` or a `Fanout`. The GIL guards every field but `users`. */
typedef struct {
    PyObject_HEAD
    shmt_channel *channel;   /* NULL once closed */
    shmt_channel *closing;   /* the channel, from the start of a close until its end */
    bool sending, receiving; /* a call is running in that direction */
    pthread_t sender;        /* the thread that is sending */
    struct Waiter *waiters;  /* the sends that wait for their turn, oldest first */
    atomic_int users;        /* threads that are using the channel without the GIL */
    bool polled;             /* fileno() has been called */
    bool end_reported;       /* a call has raised because the peer is gone */
    PyObject *pending;       /* bytes: a message, or its start, that no caller has received yet */
    PyObject *unpickled;     /* the object in `pending`, if Ctrl-C kept it from being returned */
    bool has_message;        /* `pending` is a whole message */
    uint64_t messages_sent, bytes_sent, messages_received, bytes_received;
    uint64_t views_copied; /* messages that `_recv_view` could not return in place */
} Endpoint;

/* A mapped segment, until a channel or a workspace takes it over. */
typedef struct {
    PyObject_HEAD
    shmt_segment segment;
    unsigned side, sides; /* `sides` is 0 for a pipe */
} Mapping;

/* The sender's side of one segment of a pool. */
typedef struct {
    PyObject_HEAD
    int descriptor;
    shmt_block *block, *revoked; /* `revoked` is what a buffer that was kept now points to */
    uint64_t ticket, length;     /* of the last message that was sent, and the last lent */
    unsigned long forks;
} Slot;

typedef struct {
    int64_t timeout; /* nanoseconds; negative for none */
    int64_t at;      /* 0 until the first wait, so that the fast path never reads the clock */
} Deadline;

/* One non-blocking call, to be repeated until it is done. */
typedef struct Operation {
    shmt_status (*attempt)(shmt_channel *, struct Operation *);
    unsigned interest; /* SHMT_READABLE or SHMT_WRITABLE */
    bool small;        /* quick enough to try once without releasing the GIL */
    union {
        struct {
            const shmt_part *parts;
            size_t count;
        };
        uint64_t length;
        char *buffer;
        const shmt_reference *reference;
    };
    bool waited;
    PyObject **wait_logger; /* for `log_wait`; NULL if this wait is not logged */
} Operation;

/* A `PyMethodDef` for a function whose signature is not exactly PyCFunction's. */
#define METHOD(name, function, flags, doc)                                                         \
    { name, (PyCFunction)(void (*)(void))function, flags, doc }
#define FAST (METH_FASTCALL | METH_KEYWORDS)

/* A `PyType_Spec` for a type of this module. The last arguments are its slots. */
#define TYPE_SPEC(name, size, flags, ...)                                                          \
    {                                                                                              \
        "shmtransport._native." name, size, 0, Py_TPFLAGS_DEFAULT | (flags), (PyType_Slot[]) {     \
            __VA_ARGS__, { 0 }                                                                     \
        }                                                                                          \
    }
#define SLOT(number, value)                                                                        \
    { number, value }

extern PyType_Spec endpoint_spec, enqueuer_spec, fanout_spec, poller_spec, workspace_spec;
extern PyType_Spec file_spec, lease_spec, slot_spec;
extern PyTypeObject *endpoint_type, *fanout_type, *lease_type, *mapping_type, *slot_type;
extern size_t pool_bytes; /* the total size of this process's slots */

/* Parses the arguments (first, timeout=None) of a FAST method, or just (timeout=None) if
 * `first_name` is NULL. `*first` is a borrowed reference. */
int parse_arguments(const char *method, const char *first_name, PyObject *const *arguments,
                    Py_ssize_t count, PyObject *keywords, PyObject **first, Deadline *);
/* Starts a deadline from a number of seconds. None and NULL mean no limit. */
int parse_timeout(PyObject *timeout, Deadline *);
/* Returns when the deadline expires. The first call starts its clock at `now`. */
int64_t deadline_time(Deadline *, int64_t now);
/* Raises an exception object, and steals the reference. NULL leaves the current exception set. */
void raise_new(PyObject *error);
/* Raises the exception that the subclass's `_failure(problem, amount)` makes, and returns -1. */
int raise_error(Endpoint *, const char *problem, unsigned long long amount);
/* Returns the name that `_failure` knows a status by, or NULL if the channel is still usable. */
const char *problem_of(shmt_status);
/* Raises the error for a status that ended the channel. It does nothing for SHMT_EXCEPTION. */
void raise_status(Endpoint *, shmt_status);
/* Raises if the endpoint is closed, or belongs to the parent of this process. */
int check_open(Endpoint *);
/* Like `check_open`, but also raises if another call is sending. */
int check_can_send(Endpoint *);
/* Lets Python log a long wait, through the callable that `waiter._wait_logger()` returns. That is
 * cached in `*wait_logger`, which starts as NULL, and which the caller releases after the wait. */
int log_wait(void *waiter, PyObject **wait_logger);
/* Repeats the operation until it is done, and returns its status, or SHMT_AGAIN once the deadline
 * has passed. It releases the GIL and runs signal handlers, so the endpoint may be closed on
 * return. */
shmt_status run_operation(Endpoint *, Operation *, Deadline *);

/* Returns whether this process may use the channel. */
static inline bool is_open(const Endpoint *self) { return self->channel && !self->channel->forked; }

/* Like PyObject_GetBuffer, but only for contiguous memory that holds no objects or pointers. */
int view_values(PyObject *buffer, Py_buffer *, int flags);

/* Marks the endpoint closed, waits until no other thread is using the channel, and returns it. The
 * caller must destroy it. */
shmt_channel *take_channel(Endpoint *);
/* The destructor and the methods that `Endpoint` and `Fanout` share. */
void endpoint_dealloc(Endpoint *);
PyObject *endpoint_close(Endpoint *, PyObject *);
PyObject *endpoint_abort(Endpoint *, PyObject *);
PyObject *endpoint_counters(Endpoint *, PyObject *);
PyObject *endpoint_progress(Endpoint *, PyObject *);

/* The sending methods, in send.c. */
PyObject *endpoint_send(Endpoint *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *endpoint_send_parts(Endpoint *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *endpoint_offer(Endpoint *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *endpoint_pass_slot(Endpoint *, PyObject *);
PyObject *endpoint_send_slot(Endpoint *, PyObject *);
PyObject *endpoint_await_reader(Endpoint *, PyObject *);

/* The receiving methods, in receive.c. */
PyObject *endpoint_recv(Endpoint *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *endpoint_recv_into(Endpoint *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *endpoint_recv_object(Endpoint *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *endpoint_recv_view(Endpoint *, PyObject *);
PyObject *endpoint_poll(Endpoint *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *endpoint_peek(Endpoint *, PyObject *);
PyObject *endpoint_pending_bytes(Endpoint *, PyObject *);
PyObject *endpoint_whole_message(Endpoint *, PyObject *);
PyObject *endpoint_fileno(Endpoint *, PyObject *);

/* The methods for an event loop, in event_loop.c. */
PyObject *endpoint_join_loop(Endpoint *, PyObject *);
PyObject *endpoint_spin(Endpoint *, PyObject *);
PyObject *endpoint_arm(Endpoint *, PyObject *);
PyObject *endpoint_abandon(Endpoint *, PyObject *);

/* Sends a small message if every reader is alive and has space for it, and otherwise sends nothing.
 * Returns whether it did. It never releases the GIL or raises. */
bool send_at_once(Endpoint *fanout, shmt_part message, uint64_t max_unread);
/* Pickles a small value of built-in types into the buffer. Returns the length, or 0 if the value
 * needs Python's pickler. It never raises. */
size_t fast_pickle(PyObject *value, char *buffer, size_t space);

/* The module functions in system.c. */
extern PyMethodDef system_functions[];

/* Returns a writable buffer over a bytes object that no other code has seen. */
PyObject *block_from_bytes(PyObject *);
/* Returns a memoryview of a message in a pool, which takes its own hold on the block. */
PyObject *view_of_lease(shmt_lease);
/* The last step of every `tp_dealloc`: frees the object, and releases its type. */
void free_instance(PyObject *);
/* Appends `item`, and steals the reference. On failure, or if `item` is NULL, it clears `*list`. */
void append(PyObject **list, PyObject *item);

#endif
