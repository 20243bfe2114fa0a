/* The extension module `shmtransport._native`, and its two small types, `Mapping` and `Block`. */
#include "arrays.h"

#include "../shm/ring.h"
#include "../shm/ring_layout.h"
#include "../socket/tcp.h"
#include "poller.h"

PyTypeObject *endpoint_type, *fanout_type, *lease_type, *mapping_type, *slot_type;
static PyTypeObject *block_type;

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

void append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item))) Py_CLEAR(*list);
    Py_XDECREF(item);
}

/* Mapping(descriptor, size, side, sides=0): a segment that nothing has taken over yet. */

static PyObject *mapping_new(PyTypeObject *type, PyObject *arguments,
                             PyObject *Py_UNUSED(keywords)) {
    int descriptor;
    unsigned long long size;
    unsigned side, sides = 0;
    if (!PyArg_ParseTuple(arguments, "iKI|I", &descriptor, &size, &side, &sides)) return NULL;
    Mapping *self = (Mapping *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->side = side;
    self->sides = sides;
    if ((errno = shmt_ring_map(&self->segment, descriptor, size, side, sides))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static PyObject *mapping_close(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    shmt_segment_unmap(&((Mapping *)self)->segment);
    Py_RETURN_NONE;
}

static void mapping_dealloc(PyObject *self) {
    shmt_segment_unmap(&((Mapping *)self)->segment);
    free_instance(self);
}

static PyMethodDef mapping_methods[] = {{"close", mapping_close, METH_NOARGS, NULL}, {0}};

static PyType_Spec mapping_spec =
    TYPE_SPEC("Mapping", sizeof(Mapping), 0, SLOT(Py_tp_new, mapping_new),
              SLOT(Py_tp_dealloc, mapping_dealloc), SLOT(Py_tp_methods, mapping_methods));

/* Block: a received message as writable memory, so that arrays can live in it without a copy. */

typedef struct {
    PyObject_HEAD
    PyObject *bytes; /* Python code never sees this object, so it is safe to modify */
} Block;

PyObject *block_from_bytes(PyObject *bytes) {
    PyObject *self = PyType_GenericAlloc(block_type, 0);
    if (self) ((Block *)self)->bytes = Py_NewRef(bytes);
    return self;
}

static int block_get_buffer(PyObject *self, Py_buffer *view, int flags) {
    PyObject *bytes = ((Block *)self)->bytes;
    return PyBuffer_FillInfo(view, self, PyBytes_AsString(bytes), PyBytes_Size(bytes), 0, flags);
}

static void block_dealloc(PyObject *self) {
    Py_DECREF(((Block *)self)->bytes);
    free_instance(self);
}

static PyType_Spec block_spec =
    TYPE_SPEC("Block", sizeof(Block), Py_TPFLAGS_DISALLOW_INSTANTIATION,
              SLOT(Py_bf_getbuffer, block_get_buffer), SLOT(Py_tp_dealloc, block_dealloc));

static PyMethodDef functions[] = {METHOD("post_to_store", store_post, METH_FASTCALL, NULL),
                                  METHOD("order_requests", store_order, METH_VARARGS, NULL),
                                  {0}};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmtransport._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    PyObject *table = module ? PyLong_FromVoidPtr((void *)&shmt_api_table) : NULL;
    if (!table || PyModule_AddObjectRef(module, "API_ADDRESS", table) ||
        PyModule_AddIntConstant(module, "HEADER_BYTES", SHMT_HEADER_BYTES) ||
        PyModule_AddIntConstant(module, "NONCE_BYTES", sizeof(shmt_ring_header)) ||
        PyModule_AddIntConstant(module, "SIDE_BYTES", sizeof(shmt_side)) ||
        PyModule_AddIntConstant(module, "MIN_SHARED_BYTES", SHMT_MIN_SHARED_BYTES) ||
        PyModule_AddIntConstant(module, "SILENCE_SECONDS", SHMT_SILENCE_SECONDS) ||
        PyModule_AddIntConstant(module, "POOL_SEGMENTS", SHMT_POOL_SEGMENTS) ||
        PyModule_AddIntConstant(module, "POOL_HEADER_BYTES", sizeof(shmt_pool_segment)) ||
        !(lease_type = add_type(module, &lease_spec)) ||
        !(slot_type = add_type(module, &slot_spec)) || !add_type(module, &file_spec) ||
        !(endpoint_type = add_type(module, &endpoint_spec)) ||
        !(fanout_type = add_type(module, &fanout_spec)) || !add_type(module, &enqueuer_spec) ||
        !add_type(module, &poller_spec) || !(mapping_type = add_type(module, &mapping_spec)) ||
        !(block_type = add_type(module, &block_spec)) || !add_type(module, &workspace_spec) ||
        add_array_functions(module) || PyModule_AddFunctions(module, system_functions))
        Py_CLEAR(module);
    Py_XDECREF(table);
    return module;
}
