/* The order in which requests from a store's different clients take effect.
 *
 * A `set` returns as soon as its request is in the pipe. The sender may then signal another
 * process, whose request must take effect second. But the server reads its pipes in no useful
 * order:
 *
 *     client A    set(k) at t=1 --- signals B
 *     client B                                get(k) at t=2
 *     server                                      reads B's pipe     sweeps at t=3, finds A's set
 *
 * So every request starts with the time at which it was sent, and none runs until every pipe has
 * been read ("swept") after that time. Any request that could have caused it has then been found
 * too. Here the server runs A's set and then B's get. A request that the sweep finds and that was
 * sent after t=3 waits for the next sweep.
 *
 * A client whose clock differs from the master's sends the time 0. Its requests, like errors and
 * other events, count from when the server reads them.
 */
#include "poller.h"

#include <endian.h>
#include <stdlib.h>

#include "../parts.h"

typedef struct {
    uint64_t time;
    Py_ssize_t arrival; /* breaks ties, because qsort is not stable */
    PyObject *event;
} TimedEvent;

static int compare(const void *first, const void *second) {
    const TimedEvent *a = first, *b = second;
    if (a->time != b->time) return a->time < b->time ? -1 : 1;
    return a->arrival < b->arrival ? -1 : 1;
}

/* Returns the time at which an event was sent, or UINT64_MAX if it does not say. */
static uint64_t sent_at(PyObject *event) {
    PyObject *message = PyTuple_GetItem(event, 1);
    uint64_t time = 0;
    if (PyBytes_CheckExact(message) && PyBytes_Size(message) >= (Py_ssize_t)sizeof time)
        memcpy(&time, PyBytes_AsString(message), sizeof time);
    return time ? le64toh(time) : UINT64_MAX;
}

static bool is_all_from(PyObject *events, PyObject *pipe) {
    for (Py_ssize_t index = PyList_Size(events); index--;)
        if (event_part(events, index, 0) != pipe) return false;
    return true;
}

PyObject *order_events(PyObject *early, uint64_t swept_at, PyObject *late) {
    Py_ssize_t early_count = PyList_Size(early), count = early_count + PyList_Size(late);
    PyObject *pipe = count ? event_part(early_count ? early : late, 0, 0) : NULL;
    if (is_all_from(early, pipe) && is_all_from(late, pipe)) return PyTuple_Pack(2, early, late);

    TimedEvent *timed = PyMem_Calloc((size_t)count, sizeof *timed);
    if (!timed) return PyErr_NoMemory();
    for (Py_ssize_t index = 0; index < count; index++) {
        bool is_early = index < early_count;
        PyObject *event = PyList_GetItem(is_early ? early : late, index - !is_early * early_count);
        uint64_t time = shmt_min(sent_at(event), is_early ? swept_at : UINT64_MAX);
        timed[index] = (TimedEvent){time, index, event};
    }
    qsort(timed, (size_t)count, sizeof *timed, compare);
    PyObject *lists = Py_BuildValue("[][]");
    for (TimedEvent *each = timed; lists && each < timed + count; each++)
        if (PyList_Append(PyTuple_GetItem(lists, each->time > swept_at), each->event))
            Py_CLEAR(lists);
    PyMem_Free(timed);
    return lists;
}

PyObject *store_order(PyObject *Py_UNUSED(ignored), PyObject *arguments) {
    PyObject *early, *late;
    unsigned long long swept_at;
    if (!PyArg_ParseTuple(arguments, "O!KO!", &PyList_Type, &early, &swept_at, &PyList_Type, &late))
        return NULL;
    return order_events(early, swept_at, late);
}
