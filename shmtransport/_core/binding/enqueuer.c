/* `Enqueuer`, the base class of a queue's writer. It pickles an object, and sends it at once if the
 * ring has space. Otherwise it calls the subclass's `_deliver`.
 *
 * This is in C because a server enqueues with cold caches, and these few steps then take twice as
 * long in Python.
 */
#include "binding.h"

#include <structmember.h>

#define MAX_FAST_PICKLE_BYTES 512

typedef struct {
    PyObject_HEAD
    PyObject *dump, *pickler, *stream, *buffers; /* those of a `Packer` */
    PyObject *sole_ring; /* the `Fanout` that all readers share, while it has no backlog */
    unsigned long long max_unread;
    char busy;
} Enqueuer;

static PyObject *memo_name, *empty_memo;

static int enqueuer_init(Enqueuer *self, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *pickler, *stream, *buffers;
    if (!PyArg_ParseTuple(arguments, "OO!O!K", &pickler, &PyList_Type, &stream, &PyList_Type,
                          &buffers, &self->max_unread) ||
        (!memo_name && !(memo_name = PyUnicode_InternFromString("memo"))) ||
        (!empty_memo && !(empty_memo = PyDict_New())) ||
        !(self->dump = PyObject_GetAttrString(pickler, "dump")))
        return -1;
    self->pickler = Py_NewRef(pickler);
    self->stream = Py_NewRef(stream);
    self->buffers = Py_NewRef(buffers);
    return 0;
}

static void enqueuer_dealloc(Enqueuer *self) {
    Py_XDECREF(self->dump);
    Py_XDECREF(self->pickler);
    Py_XDECREF(self->stream);
    Py_XDECREF(self->buffers);
    Py_XDECREF(self->sole_ring);
    free_instance((PyObject *)self);
}

static bool has_sole_ring(Enqueuer *self) {
    return self->sole_ring && PyObject_TypeCheck(self->sole_ring, fanout_type);
}

static bool try_fast_pickle(Enqueuer *self, PyObject *value) {
    char pickle[MAX_FAST_PICKLE_BYTES];
    shmt_part part = {pickle, has_sole_ring(self) ? fast_pickle(value, pickle, sizeof pickle) : 0};
    return part.length && send_at_once((Endpoint *)self->sole_ring, part, self->max_unread);
}

static bool try_send_pickled(Enqueuer *self) {
    if (!has_sole_ring(self) || PyList_Size(self->buffers) || PyList_Size(self->stream) != 1)
        return false;
    PyObject *pickle = PyList_GetItem(self->stream, 0);
    if (!PyBytes_CheckExact(pickle)) return false;
    shmt_part part = {PyBytes_AsString(pickle), (size_t)PyBytes_Size(pickle)};
    return send_at_once((Endpoint *)self->sole_ring, part, self->max_unread);
}

/* Drops the last object, and returns false with an exception set on failure. It replaces the memo,
 * because `clear_memo` would keep a large table and wipe all of it each time. */
static bool reset_pickler(Enqueuer *self) {
    return !PyObject_SetAttr(self->pickler, memo_name, empty_memo) &&
           !PyList_SetSlice(self->stream, 0, PY_SSIZE_T_MAX, NULL) &&
           !(PyList_Size(self->buffers) && PyList_SetSlice(self->buffers, 0, PY_SSIZE_T_MAX, NULL));
}

static PyObject *enqueuer_enqueue(Enqueuer *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2 || !self->dump) return PyErr_Format(PyExc_TypeError, "bad use of an enqueuer");
    if (parse_timeout(arguments[1], &(Deadline){0})) return NULL;
    if (self->busy) return PyObject_CallMethod((PyObject *)self, "_refuse", NULL);
    if (try_fast_pickle(self, arguments[0])) Py_RETURN_NONE;
    self->busy = true;
    PyObject *result = PyObject_CallFunctionObjArgs(self->dump, arguments[0], NULL);
    if (result && !try_send_pickled(self)) {
        Py_DECREF(result);
        result = PyObject_CallMethod((PyObject *)self, "_deliver", "(O)", arguments[1]);
    }
    if (result) {
        if (!reset_pickler(self)) Py_CLEAR(result);
    } else {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        reset_pickler(self);
        PyErr_Restore(type, value, traceback);
    }
    self->busy = false;
    return result;
}

static PyObject *enqueuer_try_again(Enqueuer *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(self->dump && try_send_pickled(self));
}

static PyMethodDef methods[] = {
    METHOD("enqueue", enqueuer_enqueue, METH_FASTCALL, NULL),
    METHOD("_try_again", enqueuer_try_again, METH_NOARGS, NULL),
    {0},
};

static PyMemberDef members[] = {
    {"_sole_ring", T_OBJECT, offsetof(Enqueuer, sole_ring), 0, NULL},
    {"_busy", T_BOOL, offsetof(Enqueuer, busy), READONLY, NULL},
    {0},
};

PyType_Spec enqueuer_spec =
    TYPE_SPEC("Enqueuer", sizeof(Enqueuer), Py_TPFLAGS_BASETYPE, SLOT(Py_tp_new, PyType_GenericNew),
              SLOT(Py_tp_init, enqueuer_init), SLOT(Py_tp_dealloc, enqueuer_dealloc),
              SLOT(Py_tp_methods, methods), SLOT(Py_tp_members, members));
