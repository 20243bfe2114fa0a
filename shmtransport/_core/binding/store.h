/* The store's small requests, sent and run without Python. `_store/protocol.py` has the format. */
#ifndef SHMT_BINDING_STORE_H
#define SHMT_BINDING_STORE_H

#include "binding.h"

/* The server's own dicts, both by key. */
typedef struct {
    PyObject *values, *waiters;
} StoreTable;

/* Whether this is a small set that wants no answer, or a get. */
bool store_is_simple(PyObject *message);

/* Returns false, with nothing done, if Python has to run the request after all. */
bool store_run_simple(const StoreTable *, Endpoint *, PyObject *message);

/* post(pipe, timed, number, operation, key, body): sends a small request at once, or returns False.
 * It keeps the GIL, so threads need no lock around it. */
PyObject *store_post(PyObject *, PyObject *const *, Py_ssize_t);

#endif
