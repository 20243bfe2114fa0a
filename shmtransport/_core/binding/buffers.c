/* Rejects buffers that hold pointers. A pointer that is sent to another process, or is overwritten
 * by a receive, would crash whoever follows it. */
#include "binding.h"

/* `format` is in the syntax of the buffer protocol (PEP 3118). */
static bool format_has_pointers(const char *format) {
    bool in_name = false; /* a record's fields are named between colons */
    for (const char *code = format; code && *code; code++) {
        in_name ^= *code == ':';
        bool is_complex = *code == 'Z' && code[1] && strchr("efdg", code[1]);
        /* Every send and receive comes here, and `strchr` would take 5% of a small one's time. */
        bool is_pointer =
            *code == 'O' || *code == 'z' || *code == 'Z' || *code == '&' || *code == 'X';
        if (is_pointer && !in_name && !is_complex) return true;
    }
    return false;
}

/* Returns the attribute, or None if it is missing. */
static PyObject *attribute(PyObject *object, const char *name) {
    PyObject *found = PyObject_GetAttrString(object, name);
    if (!found) PyErr_Clear();
    return found ? found : Py_NewRef(Py_None);
}

static bool ctype_has_pointers(PyObject *type) {
    PyObject *item = attribute(type, "_type_"), *fields = attribute(type, "_fields_");
    bool found = false;
    if (PyUnicode_Check(item))
        found = format_has_pointers(PyUnicode_AsUTF8AndSize(item, NULL));
    else if (item != Py_None) /* an array, or else a pointer */
        found = !PyObject_HasAttrString(type, "_length_") || ctype_has_pointers(item);
    for (Py_ssize_t n = 0; !found && fields != Py_None && n < PySequence_Size(fields); n++) {
        PyObject *field = PySequence_GetItem(fields, n);
        PyObject *field_type = field ? PySequence_GetItem(field, 1) : NULL;
        found = field_type && ctype_has_pointers(field_type);
        Py_XDECREF(field);
        Py_XDECREF(field_type);
    }
    Py_DECREF(item);
    Py_DECREF(fields);
    return found;
}

/* Asks NumPy's dtype or the ctypes type, for items that the format does not describe in full. */
static bool type_has_pointers(PyObject *buffer) {
    PyObject *owner = PyMemoryView_Check(buffer) ? attribute(buffer, "obj") : Py_NewRef(buffer);
    PyObject *dtype = attribute(owner, "dtype"), *has_object = attribute(dtype, "hasobject");
    bool found = has_object == Py_True || ctype_has_pointers((PyObject *)Py_TYPE(owner));
    Py_DECREF(owner);
    Py_DECREF(dtype);
    Py_DECREF(has_object);
    PyErr_Clear();
    return found;
}

int view_values(PyObject *buffer, Py_buffer *view, int flags) {
    bool has_pointers;
    if (!PyObject_GetBuffer(buffer, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
        /* A record's format may show a field as padding, and a packed record or a union as a
         * byte. */
        const char *format = view->format ? view->format : "B";
        bool may_hide = format[0] == 'T' || (format[0] == 'B' && view->itemsize > 1);
        has_pointers = format_has_pointers(format) || (may_hide && type_has_pointers(buffer));
    } else { /* NumPy has no format for dates, its own strings, and records with either. */
        PyErr_Clear();
        has_pointers = type_has_pointers(buffer);
        if (PyObject_GetBuffer(buffer, view, flags)) return -1;
    }
    if (!has_pointers) return 0;
    PyBuffer_Release(view);
    PyErr_SetString(
        PyExc_TypeError,
        "a buffer of Python objects or pointers holds only their addresses; pickle them");
    return -1;
}
