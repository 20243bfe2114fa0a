#include "store.h"

#include <endian.h>

enum { SET = 1, GET = 2 };
enum { DONE = 0 };
#define SMALL_BYTES 4096

typedef struct __attribute__((packed)) {
    uint64_t sent_at, number;
    uint8_t operation;
    uint32_t key_bytes;
    char key_and_body[];
} Request;

typedef struct __attribute__((packed)) {
    uint64_t number;
    uint8_t outcome;
} Answer;

bool store_is_simple(PyObject *message) {
    if (!PyBytes_CheckExact(message)) return false;
    size_t length = (size_t)PyBytes_Size(message);
    if (length < sizeof(Request) || length > SMALL_BYTES) return false;
    const Request *request = (const Request *)PyBytes_AsString(message);
    return request->operation == (request->number ? GET : SET) &&
           le32toh(request->key_bytes) <= length - sizeof(Request);
}

static bool set(const StoreTable *table, PyObject *key, const char *body, const char *end) {
    if (PyDict_Contains(table->waiters, key)) return false;
    PyObject *value = PyBytes_FromStringAndSize(body, end - body);
    bool done = value && !PyDict_SetItem(table->values, key, value);
    Py_XDECREF(value);
    return done;
}

static bool get(const StoreTable *table, PyObject *key, Endpoint *pipe, uint64_t number) {
    PyObject *value = PyDict_GetItem(table->values, key);
    if (!value || PyBytes_Size(value) > SMALL_BYTES || !is_open(pipe)) return false;
    shmt_part parts[] = {{&(Answer){number, DONE}, sizeof(Answer)},
                         {PyBytes_AsString(value), (size_t)PyBytes_Size(value)}};
    if (shmt_send(pipe->channel, parts, 2) == SHMT_OK) return true;
    shmt_abandon(pipe->channel);
    return false;
}

bool store_run_simple(const StoreTable *table, Endpoint *pipe, PyObject *message) {
    if (!store_is_simple(message)) return false;
    const char *start = PyBytes_AsString(message);
    const Request *request = (const Request *)start;
    uint32_t key_bytes = le32toh(request->key_bytes);
    PyObject *key = PyBytes_FromStringAndSize(request->key_and_body, key_bytes);
    bool done =
        key && (request->operation == GET ? get(table, key, pipe, request->number)
                                          : set(table, key, request->key_and_body + key_bytes,
                                                start + PyBytes_Size(message)));
    Py_XDECREF(key);
    if (!done) PyErr_Clear(); /* Python meets a lack of memory again, and knows what to do */
    return done;
}
