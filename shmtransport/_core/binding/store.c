/* The store's fast path: small sets, gets and adds, sent and served without running Python code.
 * `_store/protocol.py` defines the format. */
#include "poller.h"

#include <endian.h>
#include <stdio.h>
#include <stdlib.h>

#include "../wait.h"

enum { SET = 1, GET = 2, ADD = 3 };
enum { DONE = 0 };
#define SMALL_BYTES 4096
#define MAX_DIGITS 18 /* any number of this length fits in 64 bits */
/* `serve_store` returns after this many rounds, so that other threads can get the GIL. */
#define MAX_ROUNDS 64

/* The server's own dicts, both indexed by key. */
typedef struct {
    PyObject *values, *waiters;
} Table;

typedef struct __attribute__((packed)) {
    uint64_t sent_at, number;
    uint8_t operation;
    uint32_t key_bytes;
    char key_and_body[];
} Request;

typedef struct __attribute__((packed)) {
    uint64_t number;
    uint8_t outcome;
} Response;

static bool try_to_send(Endpoint *pipe, const shmt_part *parts, size_t count) {
    if (!is_open(pipe) || pipe->sending) return false;
    if (shmt_send(pipe->channel, parts, count) == SHMT_OK) return true;
    shmt_abandon(pipe->channel);
    return false;
}

static bool view_if_small(PyObject *data, shmt_part *part) {
    Py_ssize_t length = 0;
    *part = (shmt_part){0};
    if (PyBytes_CheckExact(data)) {
        part->data = PyBytes_AsString(data);
        length = PyBytes_Size(data);
    } else if (PyUnicode_CheckExact(data) && PyUnicode_GetLength(data) <= SMALL_BYTES) {
        if (!(part->data = PyUnicode_AsUTF8AndSize(data, &length))) PyErr_Clear();
    }
    part->length = (size_t)length;
    return part->data && length <= SMALL_BYTES;
}

PyObject *store_post(PyObject *Py_UNUSED(ignored), PyObject *const *arguments, Py_ssize_t count) {
    if (count != 6 || !PyObject_TypeCheck(arguments[0], endpoint_type)) {
        PyErr_SetString(PyExc_TypeError, "expected a pipe and five more arguments");
        return NULL;
    }
    Request request;
    shmt_part parts[3] = {{&request, sizeof request}};
    if (!view_if_small(arguments[4], &parts[1]) || !view_if_small(arguments[5], &parts[2]))
        Py_RETURN_FALSE;
    request.sent_at = arguments[1] == Py_True ? htole64((uint64_t)shmt_now()) : 0;
    request.number = htole64(PyLong_AsUnsignedLongLong(arguments[2]));
    request.operation = (uint8_t)PyLong_AsLong(arguments[3]);
    request.key_bytes = htole32((uint32_t)parts[1].length);
    if (PyErr_Occurred()) return NULL;
    return PyBool_FromLong(try_to_send((Endpoint *)arguments[0], parts, 3));
}

/* Returns whether this is a small set that needs no response, a get or an add. */
static bool is_simple(PyObject *message) {
    if (!PyBytes_CheckExact(message)) return false;
    size_t length = (size_t)PyBytes_Size(message);
    if (length < sizeof(Request) || length > SMALL_BYTES) return false;
    const Request *request = (const Request *)PyBytes_AsString(message);
    uint8_t operation = request->operation;
    return (request->number ? operation == GET || operation == ADD : operation == SET) &&
           le32toh(request->key_bytes) <= length - sizeof(Request);
}

static bool set(const Table *table, PyObject *key, const char *body, const char *end) {
    if (PyDict_Contains(table->waiters, key)) return false;
    PyObject *value = PyBytes_FromStringAndSize(body, end - body);
    bool done = value && !PyDict_SetItem(table->values, key, value);
    Py_XDECREF(value);
    return done;
}

static bool get(const Table *table, PyObject *key, Endpoint *pipe, uint64_t number) {
    PyObject *value = PyDict_GetItem(table->values, key);
    if (!value || !PyBytes_CheckExact(value) || PyBytes_Size(value) > SMALL_BYTES) return false;
    shmt_part parts[] = {{&(Response){number, DONE}, sizeof(Response)},
                         {PyBytes_AsString(value), (size_t)PyBytes_Size(value)}};
    return try_to_send(pipe, parts, 2);
}

/* Adds to a counter that exists, starts with plain digits, and does not overflow. */
static bool add(const Table *table, PyObject *key, const char *body, const char *end,
                Endpoint *pipe, uint64_t number) {
    PyObject *old = PyDict_GetItem(table->values, key);
    uint64_t word;
    if (!old || !PyBytes_CheckExact(old) || end - body != sizeof word) return false;
    memcpy(&word, body, sizeof word);
    size_t digits = strspn(PyBytes_AsString(old), "0123456789");
    long long count;
    if (!digits || digits > MAX_DIGITS ||
        __builtin_add_overflow(atoll(PyBytes_AsString(old)), (int64_t)le64toh(word), &count))
        return false;

    char text[32];
    int length = snprintf(text, sizeof text, "%lld", count);
    word = htole64((uint64_t)count);
    shmt_part parts[] = {{&(Response){number, DONE}, sizeof(Response)}, {&word, sizeof word}};
    Py_INCREF(old);
    bool done = set(table, key, text, text + length) && try_to_send(pipe, parts, 2);
    PyErr_Clear();
    if (!done) PyDict_SetItem(table->values, key, old); /* the key exists, so this cannot fail */
    Py_DECREF(old);
    return done;
}

/* Returns false, with nothing done, if Python has to run the request after all. */
static bool run_simple(const Table *table, Endpoint *pipe, PyObject *message) {
    if (!is_simple(message)) return false;
    const char *start = PyBytes_AsString(message);
    const Request *request = (const Request *)start;
    uint32_t key_bytes = le32toh(request->key_bytes);
    PyObject *key = PyBytes_FromStringAndSize(request->key_and_body, key_bytes);
    const char *body = request->key_and_body + key_bytes, *end = start + PyBytes_Size(message);
    bool done =
        key && (request->operation == SET   ? set(table, key, body, end)
                : request->operation == GET ? get(table, key, pipe, request->number)
                                            : add(table, key, body, end, pipe, request->number));
    Py_XDECREF(key);
    if (!done) PyErr_Clear(); /* Python will hit the same MemoryError, and handle it */
    return done;
}

/* One round of store_order.c. It replaces `*due` with the events that it has not run, those of its
 * sweep included. Returns 1 if it ran all that was due, 0 if Python has to take over, or -1 with an
 * exception set. */
static int serve_round(Poller *poller, const Table *table, PyObject **due) {
    if (!PyList_Size(*due) || !is_simple(event_part(*due, 0, 1))) return 0;
    uint64_t swept_at = (uint64_t)shmt_now();
    PyObject *swept = poller_sweep(poller, NULL);
    PyObject *ordered = swept ? order_events(*due, swept_at, swept) : NULL;
    Py_XDECREF(swept);
    if (!ordered) return -1;
    Py_DECREF(*due);
    PyObject *events = *due = Py_NewRef(PyTuple_GetItem(ordered, 0));

    Py_ssize_t count = PyList_Size(events), run = 0;
    for (PollEntry *entry = NULL; run < count; run++) {
        PyObject *pipe = event_part(events, run, 0);
        if (!entry || pipe != (PyObject *)entry->pipe) entry = find_entry(poller, pipe);
        /* Python may hold responses for a client, which a new one must not overtake. */
        if (!entry || entry->interests != SHMT_READABLE ||
            !run_simple(table, entry->pipe, event_part(events, run, 1)))
            break;
    }
    bool failed = PyList_SetSlice(events, count, count, PyTuple_GetItem(ordered, 1)) ||
                  PyList_SetSlice(events, 0, run, NULL);
    Py_DECREF(ordered);
    return failed ? -1 : run == count;
}

PyObject *store_serve(Poller *poller, PyObject *arguments) {
    PyObject *due;
    Table table;
    if (!PyArg_ParseTuple(arguments, "O!O!O!", &PyList_Type, &due, &PyDict_Type, &table.values,
                          &PyDict_Type, &table.waiters))
        return NULL;
    Py_INCREF(due);
    poller->woken = false;
    int outcome = 1;
    for (int round = 0; outcome > 0 && round < MAX_ROUNDS && !poller->woken; round++) {
        if (!PyList_Size(due)) {
            Py_DECREF(due);
            if (!(due = poller_gather(poller, Py_None))) return NULL;
        }
        outcome = serve_round(poller, &table, &due);
    }
    if (outcome < 0) Py_CLEAR(due);
    return due;
}
