/* File(descriptor, path): the owner of a segment's descriptor and name.
 *
 * It is written in C, because Ctrl-C can cut a constructor or a finalizer in Python short.
 */
#include "binding.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    int descriptor;
    pid_t owner;
    PyObject *path;
} File;

static PyObject *file_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int descriptor;
    PyObject *path = Py_None;
    if (!PyArg_ParseTuple(arguments, "i|O", &descriptor, &path)) return NULL;
    File *self = (File *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = getpid();
    self->path = Py_NewRef(path);
    if ((self->descriptor = shmt_above_stdio(descriptor)) < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

/* This keeps the GIL, so that no other thread forks in between. */
static PyObject *file_close(File *self, PyObject *Py_UNUSED(ignored)) {
    if (self->descriptor >= 0) close(self->descriptor);
    self->descriptor = -1;
    Py_RETURN_NONE;
}

static PyObject *file_remove(File *self, PyObject *Py_UNUSED(ignored)) {
    if (self->path && PyBytes_Check(self->path) && self->owner == getpid())
        unlink(PyBytes_AsString(self->path)); /* the other end may have been first */
    Py_CLEAR(self->path);
    return file_close(self, NULL);
}

static void file_dealloc(File *self) {
    Py_DECREF(file_remove(self, NULL));
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {METHOD("close", file_close, METH_NOARGS, NULL),
                                METHOD("remove", file_remove, METH_NOARGS, NULL),
                                {0}};

static PyMemberDef members[] = {{"descriptor", T_INT, offsetof(File, descriptor), READONLY, NULL},
                                {"path", T_OBJECT, offsetof(File, path), 0, NULL},
                                {0}};

PyType_Spec file_spec = TYPE_SPEC("File", sizeof(File), Py_TPFLAGS_BASETYPE,
                                  SLOT(Py_tp_new, file_new), SLOT(Py_tp_dealloc, file_dealloc),
                                  SLOT(Py_tp_methods, methods), SLOT(Py_tp_members, members));
