/* The methods of `Endpoint` with which `shmtransport.aio` waits in an event loop. */
#include "binding.h"

/* How much one attempt copies. Even into memory that is new, that takes less than a millisecond. */
#define STEP_BYTES (1 << 20)

PyObject *endpoint_join_loop(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    if (check_open(self)) return NULL;
    self->channel->step_bytes = STEP_BYTES;
    int descriptor = shmt_descriptor(self->channel);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

PyObject *endpoint_spin(Endpoint *self, PyObject *argument) {
    int interest;
    if (!PyArg_Parse(argument, "i", &interest) || check_open(self)) return NULL;
    const shmt_channel_ops *ops = self->channel->ops;
    return PyBool_FromLong(ops->ready(self->channel, (unsigned)interest) ||
                           ops->spin(self->channel, (unsigned)interest));
}

PyObject *endpoint_arm(Endpoint *self, PyObject *argument) {
    int interests;
    if (!PyArg_Parse(argument, "i", &interests) || check_open(self)) return NULL;
    if (shmt_arm(self->channel, (unsigned)interests)) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

PyObject *endpoint_abandon(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    if (self->channel) shmt_abandon(self->channel);
    Py_RETURN_NONE;
}
