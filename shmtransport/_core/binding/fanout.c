/* `Fanout`: the endpoint that writes to a ring with several readers. */
#include "binding.h"

#include "../shm/fanout.h"

static int fanout_init(Endpoint *self, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Mapping *mapping;
    unsigned long long limit, fallbacks;
    if (!PyArg_ParseTuple(arguments, "O!KK", mapping_type, &mapping, &limit, &fallbacks)) return -1;
    if (self->channel || !mapping->segment.base || !mapping->sides || mapping->side) {
        PyErr_SetString(PyExc_TypeError, "a fanout needs a new mapping of side 0");
        return -1;
    }
    if (!(self->channel = shmt_fanout_open(&mapping->segment, mapping->sides, limit))) {
        PyErr_NoMemory();
        return -1;
    }
    shmt_fanout_reserve(self->channel, fallbacks);
    return 0;
}

static PyObject *fanout_add_reader(Endpoint *self, PyObject *arguments) {
    unsigned side;
    if (!PyArg_ParseTuple(arguments, "I", &side) || check_open(self)) return NULL;
    if (shmt_fanout_add_reader(self->channel, side)) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "side %u cannot be added as a reader", side);
}

bool send_at_once(Endpoint *self, shmt_part part, uint64_t max_unread) {
    if (!is_open(self) || self->sending) return false;
    shmt_channel *channel = self->channel;
    shmt_status status = shmt_fanout_await(channel, max_unread, part.length);
    if (status == SHMT_AGAIN && channel->ops->spin(channel, SHMT_WRITABLE))
        status = shmt_fanout_await(channel, max_unread, part.length);
    if (status != SHMT_OK || shmt_send(channel, &part, 1) != SHMT_OK) return false;
    self->messages_sent++;
    self->bytes_sent += part.length;
    return true;
}

static shmt_status try_await(shmt_channel *channel, Operation *operation) {
    return shmt_fanout_await(channel, operation->length, SHMT_NO_MESSAGE);
}

static PyObject *fanout_await_readers(Endpoint *self, PyObject *arguments) {
    unsigned long long max_unread;
    PyObject *timeout;
    Deadline deadline;
    if (!PyArg_ParseTuple(arguments, "KO", &max_unread, &timeout) ||
        parse_timeout(timeout, &deadline) || check_can_send(self))
        return NULL;
    Operation operation = {try_await, SHMT_WRITABLE, true, .length = max_unread};
    self->sending = true;
    shmt_status status = run_operation(self, &operation, &deadline);
    self->sending = false;
    return status == SHMT_EXCEPTION ? NULL : PyBool_FromLong(status == SHMT_OK);
}

static PyObject *fanout_reader_states(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *found = check_open(self) ? NULL : PyList_New(0);
    shmt_status status;
    uint64_t taken;
    /* An allocation may run a finalizer that closes this endpoint, so check on every pass. */
    for (unsigned index = 0;
         found && is_open(self) && shmt_fanout_reader_state(self->channel, index, &status, &taken);
         index++)
        append(&found, Py_BuildValue("zK", problem_of(status), (unsigned long long)taken));
    return found;
}

static PyObject *fanout_fall_back(Endpoint *self, PyObject *Py_UNUSED(ignored)) {
    if (check_can_send(self)) return NULL;
    bool sent = shmt_fanout_fall_back(self->channel);
    self->messages_sent += sent;
    return PyBool_FromLong(sent);
}

static PyMethodDef methods[] = {
    METHOD("_add_reader", fanout_add_reader, METH_VARARGS, NULL),
    METHOD("_await_readers", fanout_await_readers, METH_VARARGS, NULL),
    METHOD("_fall_back", fanout_fall_back, METH_NOARGS, NULL),
    METHOD("_reader_states", fanout_reader_states, METH_NOARGS, NULL),
    /* A fanout cannot receive, so it has only these of an endpoint's methods. */
    METHOD("_offer", endpoint_offer, FAST, NULL),
    METHOD("_progress", endpoint_progress, METH_NOARGS, NULL),
    METHOD("_counters", endpoint_counters, METH_NOARGS, NULL),
    METHOD("_close", endpoint_close, METH_VARARGS, NULL),
    METHOD("_abort", endpoint_abort, METH_NOARGS, NULL),
    {0},
};

PyType_Spec fanout_spec =
    TYPE_SPEC("Fanout", sizeof(Endpoint), Py_TPFLAGS_BASETYPE, SLOT(Py_tp_new, PyType_GenericNew),
              SLOT(Py_tp_init, fanout_init), SLOT(Py_tp_dealloc, endpoint_dealloc),
              SLOT(Py_tp_methods, methods));
