/* `Workspace`, the base class of `_group/collectives/shm.py`'s. It parses buffers, releases the
 * GIL, runs signal handlers, and turns the core's outcomes into exceptions. */
#include "arrays.h"

#include "../collectives/workspace.h"

/* The GIL guards every field but `thread`, which belongs to the running call. */
typedef struct {
    PyObject_HEAD
    shmt_workspace *core; /* NULL once it is closed, and no call is running */
    bool busy, closed;
    PyThreadState *thread; /* while the call runs without the GIL */
    PyObject *wait_logger; /* for `log_wait`, once the running call has taken long */
    uint64_t bytes_moved;  /* the final count, once `core` is gone */
} Workspace;

static void release_gil(void *caller) { ((Workspace *)caller)->thread = PyEval_SaveThread(); }

static bool check_signals(void *caller) {
    Workspace *self = caller;
    PyEval_RestoreThread(self->thread);
    bool raised = PyErr_CheckSignals() || log_wait(self, &self->wait_logger);
    release_gil(caller);
    return raised;
}

/* Fills `sides` from the tuple. Returns the rank of the mapping's own side, or -1 with an
 * exception. */
static int parse_sides(PyObject *tuple, const Mapping *mapping, unsigned *sides) {
    int my_rank = -1;
    for (Py_ssize_t rank = 0; rank < PyTuple_Size(tuple); rank++) {
        Py_ssize_t side = PyLong_AsSsize_t(PyTuple_GetItem(tuple, rank));
        if (side == -1 && PyErr_Occurred()) return -1;
        bool fits = side >= 0 && side < mapping->sides;
        for (Py_ssize_t earlier = 0; earlier < rank; earlier++) fits &= sides[earlier] != side;
        if (!fits) {
            PyErr_Format(PyExc_ValueError,
                         "side %zd is repeated, or is not one of the segment's %u", side,
                         mapping->sides);
            return -1;
        }
        if ((sides[rank] = (unsigned)side) == mapping->side) my_rank = (int)rank;
    }
    if (my_rank < 0)
        PyErr_Format(PyExc_ValueError, "the mapping's side %u is not one of the ranks",
                     mapping->side);
    return my_rank;
}

static int workspace_init(Workspace *self, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Mapping *mapping;
    PyObject *ranks;
    double busy_poll;
    unsigned threads;
    Py_ssize_t sliced_from;
    if (!PyArg_ParseTuple(arguments, "O!O!dIn", mapping_type, &mapping, &PyTuple_Type, &ranks,
                          &busy_poll, &threads, &sliced_from))
        return -1;
    if (self->core || self->closed || !mapping->segment.base || !mapping->sides ||
        shmt_segment_is_inherited(&mapping->segment)) {
        PyErr_SetString(PyExc_TypeError, "a workspace needs a new mapping with sides");
        return -1;
    }
    Py_ssize_t count = PyTuple_Size(ranks);
    if (!count || count > SHMT_MAX_RANKS) {
        PyErr_Format(PyExc_ValueError, "a workspace has 1 to %d ranks", SHMT_MAX_RANKS);
        return -1;
    }
    unsigned sides[count];
    int my_rank = parse_sides(ranks, mapping, sides);
    if (my_rank < 0) return -1;
    shmt_workspace_options options = {.max_busy_poll = (int64_t)(busy_poll * SHMT_SECOND),
                                      .threads = threads,
                                      .sliced_from = sliced_from,
                                      .caller = self,
                                      .before_blocking = release_gil,
                                      .is_interrupted = check_signals};
    self->core =
        shmt_workspace_open(&mapping->segment, mapping->sides, sides, count, my_rank, &options);
    if (self->core) return 0;
    if (errno == ENOSPC)
        PyErr_Format(PyExc_ValueError, "a segment of %zu bytes is too small for %zd ranks",
                     mapping->segment.size, count);
    else
        PyErr_NoMemory();
    return -1;
}

static void destroy_core(Workspace *self) {
    if (!self->core) return;
    self->bytes_moved = self->core->bytes_moved;
    shmt_workspace_destroy(self->core);
    self->core = NULL;
}

static void workspace_dealloc(Workspace *self) {
    destroy_core(self);
    free_instance((PyObject *)self);
}

static void refuse(Workspace *self, const char *problem) {
    raise_new(PyObject_CallMethod((PyObject *)self, "_refusal", "s", problem));
}

static void raise_failure(Workspace *self) {
    static const char *const causes[SHMT_CAUSES] = {
        [SHMT_RANK_CLOSED] = "closed",     [SHMT_RANK_DIED] = "died",
        [SHMT_RANK_ABORTED] = "gave-up",   [SHMT_RANK_LATE] = "late",
        [SHMT_RANK_CORRUPT] = "scribbled",
    };
    shmt_failure failure = shmt_get_failure(self->core);
    PyObject *at_fault = PyList_New(0);
    for (unsigned rank = 0; at_fault && rank < self->core->size; rank++)
        if (rank == failure.blamed ||
            (failure.cause == SHMT_RANK_LATE && self->core->ranks[rank].late))
            append(&at_fault, PyLong_FromLong(rank));
    if (at_fault)
        raise_new(PyObject_CallMethod((PyObject *)self, "_failure", "sNII", causes[failure.cause],
                                      at_fault, failure.reporter, self->core->rank));
}

static PyObject *describe_call(shmt_workspace *core, unsigned rank) {
    static const char *const kinds[] = {[SHMT_REDUCE_WHOLE] = "reduce",
                                        [SHMT_REDUCE_SLICED] = "sliced reduce",
                                        [SHMT_REDUCE_SCATTER] = "reduce_scatter",
                                        [SHMT_EXCHANGE] = "exchange"};
    shmt_call *call = shmt_call_of(core, rank);
    const uint64_t *inputs = shmt_details_of(call);
    const shmt_exchange_details *details = shmt_details_of(call);
    bool exchanges = call->kind == SHMT_EXCHANGE;
    PyObject *sent = PyList_New(0), *received = sent ? PyList_New(0) : NULL;
    for (unsigned other = 0; sent && received && other < core->size; other++) {
        if (call->kind == SHMT_REDUCE_SCATTER)
            append(&sent, PyLong_FromUnsignedLongLong(inputs[other]));
        if (!exchanges) continue;
        append(&sent, PyLong_FromUnsignedLongLong(details->peers[other].sent));
        append(&received, PyLong_FromUnsignedLongLong(details->peers[other].received));
    }
    Py_ssize_t label_bytes = exchanges ? strnlen(details->label, sizeof details->label) : 0;
    return Py_BuildValue("sy#ssiKNN", kinds[call->kind], details->label, label_bytes,
                         shmt_op_names[call->op], shmt_dtype_names[call->dtype], call->root,
                         (unsigned long long)call->bytes, sent, received);
}

static void raise_mismatch(Workspace *self) {
    PyObject *calls = PyList_New(0);
    for (unsigned rank = 0; calls && rank < self->core->size; rank++)
        append(&calls, describe_call(self->core, rank));
    if (calls) raise_new(PyObject_CallMethod((PyObject *)self, "_mismatch", "(N)", calls));
}

static bool is_forked(Workspace *self) {
    return self->core && shmt_segment_is_inherited(&self->core->segment);
}

/* Starts a collective, or raises and returns false. Until `leave_call`, `core` stays allocated,
 * even if an argument's Python code or a signal handler closes the workspace. */
static bool enter_call(Workspace *self, const char *method, Py_ssize_t count, Py_ssize_t wanted) {
    if (count != wanted)
        PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", method, wanted, count);
    else if (is_forked(self))
        refuse(self, "forked");
    else if (!self->core || self->closed)
        refuse(self, "closed");
    else if (self->busy)
        refuse(self, "busy");
    else
        return self->busy = true;
    return false;
}

/* Takes the GIL back if the call released it. Returns true for SHMT_DONE, and otherwise raises. */
static bool end_blocking(Workspace *self, shmt_outcome outcome) {
    if (self->thread) PyEval_RestoreThread(self->thread);
    self->thread = NULL;
    Py_CLEAR(self->wait_logger);
    if (outcome == SHMT_DONE) return true;
    if (PyErr_Occurred()) return false; /* a signal handler raised */
    if (outcome == SHMT_NO_MEMORY)
        PyErr_NoMemory();
    else if (outcome == SHMT_MISMATCH)
        raise_mismatch(self);
    else if (is_forked(self) || self->closed)
        refuse(self, self->closed ? "closed" : "forked");
    else
        raise_failure(self);
    return false;
}

static PyObject *leave_call(Workspace *self, bool done) {
    self->busy = false;
    if (self->closed) destroy_core(self);
    return done ? Py_NewRef(Py_None) : NULL;
}

static shmt_span span_of(const Py_buffer *view) { return (shmt_span){view->buf, view->len}; }

static bool parse_root(Workspace *self, PyObject *number, int *root) {
    long rank = PyLong_AsLong(number);
    if (rank == -1 && PyErr_Occurred()) return false;
    *root = (int)rank;
    if (rank >= SHMT_ALL_RANKS && rank < self->core->size) return true;
    PyErr_Format(PyExc_ValueError, "root %ld is not one of the %u ranks", rank, self->core->size);
    return false;
}

static PyObject *workspace_reduce(Workspace *self, PyObject *const *arguments, Py_ssize_t count) {
    if (!enter_call(self, "reduce", count, 4)) return NULL;
    Py_buffer view;
    int root, op = parse_op(arguments[1]), dtype = -1;
    if (op >= 0 && parse_root(self, arguments[3], &root)) {
        bool writes = root == SHMT_ALL_RANKS || root == (int)self->core->rank;
        dtype = view_array(arguments[0], &view, writes ? PyBUF_WRITABLE : 0, arguments[2]);
    }
    if (dtype < 0) return leave_call(self, false);
    bool done = kernel_for(op, dtype) &&
                end_blocking(self, shmt_reduce(self->core, span_of(&view), op, dtype, root));
    PyBuffer_Release(&view);
    return leave_call(self, done);
}

static PyObject *one_per_rank(Workspace *self, PyObject *sequence, const char *name) {
    PyObject *tuple = PySequence_Tuple(sequence);
    if (!tuple || PyTuple_Size(tuple) == self->core->size) return tuple;
    PyErr_Format(PyExc_ValueError, "%s has %zd buffers, but there are %u ranks", name,
                 PyTuple_Size(tuple), self->core->size);
    Py_DECREF(tuple);
    return NULL;
}

static bool view_input(PyObject *input, Py_buffer *view, PyObject *dtype_name, int dtype,
                       const Py_buffer *output) {
    int found = view_array(input, view, PyBUF_SIMPLE, dtype_name);
    if (found >= 0 && found != dtype)
        PyErr_Format(PyExc_TypeError, "an input is %s, but the output is %s",
                     shmt_dtype_names[found], shmt_dtype_names[dtype]);
    return found == dtype && !check_overlap(output, view);
}

static PyObject *workspace_reduce_scatter(Workspace *self, PyObject *const *arguments,
                                          Py_ssize_t count) {
    if (!enter_call(self, "reduce_scatter", count, 4)) return NULL;
    unsigned ranks = self->core->size;
    Py_buffer views[ranks + 1], *output = &views[ranks];
    shmt_span spans[ranks];
    memset(views, 0, sizeof views);
    int op = parse_op(arguments[2]);
    int dtype = op < 0 ? -1 : view_array(arguments[0], output, PyBUF_WRITABLE, arguments[3]);
    PyObject *inputs = NULL;
    if (dtype >= 0 && kernel_for(op, dtype)) inputs = one_per_rank(self, arguments[1], "inputs");
    bool done = inputs;
    for (unsigned rank = 0; done && rank < ranks; rank++) {
        done = view_input(PyTuple_GetItem(inputs, rank), &views[rank], arguments[3], dtype, output);
        spans[rank] = span_of(&views[rank]);
    }
    done = done &&
           end_blocking(self, shmt_reduce_scatter(self->core, span_of(output), spans, op, dtype));
    release_views(views, ranks + 1);
    Py_XDECREF(inputs);
    return leave_call(self, done);
}

static bool view_each(Workspace *self, PyObject *sequence, const char *name, int flags,
                      Py_buffer *views, shmt_span *spans) {
    PyObject *tuple = one_per_rank(self, sequence, name);
    bool viewed = tuple;
    for (unsigned rank = 0; viewed && rank < self->core->size; rank++) {
        PyObject *buffer = PyTuple_GetItem(tuple, rank);
        viewed = buffer == Py_None || !view_values(buffer, &views[rank], flags);
        spans[rank] = span_of(&views[rank]);
    }
    Py_XDECREF(tuple);
    return viewed;
}

static const char *parse_label(PyObject *label) {
    Py_ssize_t bytes;
    const char *text = PyUnicode_AsUTF8AndSize(label, &bytes);
    if (!text || (bytes < SHMT_LABEL_BYTES && strlen(text) == (size_t)bytes)) return text;
    PyErr_Format(PyExc_ValueError, "a label takes at most %d bytes, and no NUL: %R",
                 SHMT_LABEL_BYTES - 1, label);
    return NULL;
}

static PyObject *workspace_exchange(Workspace *self, PyObject *const *arguments, Py_ssize_t count) {
    if (!enter_call(self, "exchange", count, 3)) return NULL;
    unsigned ranks = self->core->size;
    Py_buffer views[2 * ranks];
    shmt_span sends[ranks], receives[ranks];
    memset(views, 0, sizeof views);
    const char *label = parse_label(arguments[0]);
    bool done =
        label && view_each(self, arguments[1], "sends", PyBUF_SIMPLE, views, sends) &&
        view_each(self, arguments[2], "receives", PyBUF_WRITABLE, views + ranks, receives) &&
        end_blocking(self, shmt_exchange(self->core, label, sends, receives));
    release_views(views, 2 * ranks);
    return leave_call(self, done);
}

static PyObject *workspace_await_callers(Workspace *self, PyObject *seconds) {
    Deadline deadline;
    if (parse_timeout(seconds, &deadline)) return NULL;
    /* The call itself reports whatever is wrong. */
    if (!self->core || self->closed || self->busy || is_forked(self)) Py_RETURN_FALSE;
    self->busy = true;
    bool all_call = shmt_await_callers(self->core, deadline.timeout);
    Py_DECREF(leave_call(self, end_blocking(self, SHMT_DONE)));
    return PyBool_FromLong(all_call);
}

static PyObject *workspace_close(Workspace *self, PyObject *Py_UNUSED(ignored)) {
    if (self->core) shmt_workspace_leave(self->core, SHMT_RANK_CLOSED);
    self->closed = true;
    if (!self->busy) destroy_core(self);
    Py_RETURN_NONE;
}

static PyObject *workspace_abandon(Workspace *self, PyObject *Py_UNUSED(ignored)) {
    if (self->core) shmt_workspace_leave(self->core, SHMT_RANK_ABORTED);
    Py_RETURN_NONE;
}

static PyObject *workspace_waiting_for(Workspace *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *late = PyList_New(0);
    bool is_running = self->busy && !is_forked(self);
    for (unsigned rank = 0; late && is_running && rank < self->core->size; rank++)
        if (shmt_is_late(self->core, rank)) append(&late, PyLong_FromLong(rank));
    return late;
}

static PyObject *workspace_bytes_moved(Workspace *self, void *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLongLong(self->core ? self->core->bytes_moved : self->bytes_moved);
}

static PyObject *workspace_get_timeout(Workspace *self, void *Py_UNUSED(ignored)) {
    int64_t timeout = self->core ? self->core->timeout : -1;
    return timeout < 0 ? Py_NewRef(Py_None) : PyFloat_FromDouble((double)timeout / SHMT_SECOND);
}

static int workspace_set_timeout(Workspace *self, PyObject *seconds, void *Py_UNUSED(ignored)) {
    Deadline deadline;
    if (parse_timeout(seconds, &deadline)) return -1;
    if (self->core) self->core->timeout = deadline.timeout;
    return 0;
}

static PyObject *workspace_min_bytes(PyObject *Py_UNUSED(ignored), PyObject *arguments) {
    unsigned ranks;
    if (!PyArg_ParseTuple(arguments, "I", &ranks)) return NULL;
    return PyLong_FromSize_t(2 * (size_t)ranks * shmt_min_staging_bytes(ranks));
}

static PyMethodDef methods[] = {
    METHOD("reduce", workspace_reduce, METH_FASTCALL, NULL),
    METHOD("reduce_scatter", workspace_reduce_scatter, METH_FASTCALL, NULL),
    METHOD("exchange", workspace_exchange, METH_FASTCALL, NULL),
    METHOD("await_callers", workspace_await_callers, METH_O, NULL),
    METHOD("close", workspace_close, METH_NOARGS, NULL),
    METHOD("abandon", workspace_abandon, METH_NOARGS, NULL),
    METHOD("_waiting_for", workspace_waiting_for, METH_NOARGS, NULL),
    METHOD("_min_bytes", workspace_min_bytes, METH_VARARGS | METH_STATIC, NULL),
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "bytes_moved", .get = (getter)workspace_bytes_moved},
    {.name = "timeout", .get = (getter)workspace_get_timeout, .set = (setter)workspace_set_timeout},
    {0},
};

PyType_Spec workspace_spec = TYPE_SPEC(
    "Workspace", sizeof(Workspace), Py_TPFLAGS_BASETYPE, SLOT(Py_tp_new, PyType_GenericNew),
    SLOT(Py_tp_init, workspace_init), SLOT(Py_tp_dealloc, workspace_dealloc),
    SLOT(Py_tp_methods, methods), SLOT(Py_tp_getset, properties));
