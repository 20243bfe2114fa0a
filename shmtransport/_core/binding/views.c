/* The objects behind `reserve` and `recv_view`. pool.h describes the protocol.
 *
 * A `Lease` exports one message's memory. Every view and array that is derived from it keeps it
 * alive, so its death is the moment at which the segment can be reused. The views of a forked child
 * cannot be counted, so a segment that was in use during a fork is replaced instead.
 */
#include "binding.h"

#include <stdlib.h>
#include <sys/mman.h>

#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

size_t pool_bytes;
static _Atomic unsigned long forks;

static void count_fork(void) { forks++; }

__attribute__((constructor)) static void handle_forks(void) {
    pthread_atfork(count_fork, NULL, NULL);
}

typedef struct {
    PyObject_HEAD
    shmt_lease lease; /* a sender's has no ticket */
    unsigned long forks;
} Lease;

PyObject *view_of_lease(shmt_lease lease) {
    Lease *self = (Lease *)PyType_GenericAlloc(lease_type, 0); /* this runs no collection */
    if (!self) return NULL;
    self->lease = lease;
    self->forks = forks;
    lease.block->holders++;
    PyObject *view = PyMemoryView_FromObject((PyObject *)self);
    if (!view) self->lease.ticket = 0; /* the message has not been received */
    Py_DECREF(self);
    return view;
}

static int lease_get_buffer(Lease *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->lease.block->segment->payload,
                             (Py_ssize_t)self->lease.length, self->lease.ticket != 0, flags);
}

static void lease_dealloc(Lease *self) {
    if (self->lease.ticket) shmt_lease_end(&self->lease, self->forks == forks);
    shmt_block_drop(&self->lease.block);
    free_instance((PyObject *)self);
}

PyType_Spec lease_spec =
    TYPE_SPEC("Lease", sizeof(Lease), Py_TPFLAGS_DISALLOW_INSTANTIATION,
              SLOT(Py_bf_getbuffer, lease_get_buffer), SLOT(Py_tp_dealloc, lease_dealloc));

/* Slot(descriptor): the sender's side of one segment. */

static PyObject *slot_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int descriptor;
    if (!PyArg_ParseTuple(arguments, "i", &descriptor)) return NULL;
    Slot *self = (Slot *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->forks = forks;
    if ((self->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) < 0 ||
        !(self->block = shmt_block_map(self->descriptor, false))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    /* Huge pages are faster to write and to move. Linux has this call from 6.1 on. */
    Py_BEGIN_ALLOW_THREADS;
    madvise(self->block->segment, self->block->size, MADV_COLLAPSE);
    Py_END_ALLOW_THREADS;
    pool_bytes += self->block->size;
    return (PyObject *)self;
}

static void slot_dealloc(Slot *self) {
    if (self->block) pool_bytes -= self->block->size;
    if (self->descriptor >= 0) close(self->descriptor);
    shmt_block_drop(&self->block);
    shmt_block_drop(&self->revoked);
    free_instance((PyObject *)self);
}

static PyObject *slot_room(Slot *self, PyObject *Py_UNUSED(ignored)) {
    uint64_t released = atomic_load(&self->block->segment->released);
    if (self->block->holders > 1 || (self->revoked && self->revoked->holders > 1) ||
        (released != self->ticket && released != ~self->ticket))
        Py_RETURN_NONE;
    bool reusable = released == self->ticket && self->forks == forks;
    return PyLong_FromSize_t(reusable ? self->block->size - sizeof(shmt_pool_segment) : 0);
}

static PyObject *slot_lend(Slot *self, PyObject *length) {
    size_t bytes = PyLong_AsSize_t(length);
    if (bytes > self->block->size - sizeof(shmt_pool_segment))
        return PyErr_Format(PyExc_ValueError, "the segment cannot hold %R bytes", length);
    shmt_block_drop(&self->revoked);
    return view_of_lease((shmt_lease){self->block, 0, self->length = bytes});
}

/* Arrays that were derived from the lent buffer cannot be invalidated. So the shared mapping moves
 * away, and a copy-on-write mapping takes its place. Moving keeps the page tables, which saves the
 * next message its page faults. Linux before 5.13 cannot move it, so it maps the segment again. */
static PyObject *slot_revoke(Slot *self, PyObject *Py_UNUSED(ignored)) {
    shmt_block *lent = self->block;
    if (lent->holders == 1) Py_RETURN_NONE;
    shmt_block *moved = malloc(sizeof *moved);
    if (!moved) return PyErr_NoMemory();
    int access = PROT_READ | PROT_WRITE, own = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    size_t size = lent->size;
    void *base = mremap(lent->segment, size, size, MREMAP_MAYMOVE | MREMAP_DONTUNMAP,
                        shmt_aligned_hint(size));
    if (base == MAP_FAILED) base = mmap(NULL, size, access, MAP_SHARED, self->descriptor, 0);
    *moved = (shmt_block){base, size, 1};
    if (base == MAP_FAILED ||
        mmap(lent->segment, size, access, own, self->descriptor, 0) == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        shmt_block_drop(&moved);
        return NULL;
    }
    self->revoked = lent;
    self->block = moved;
    Py_RETURN_NONE;
}

static PyMethodDef slot_methods[] = {METHOD("room", slot_room, METH_NOARGS, NULL),
                                     METHOD("lend", slot_lend, METH_O, NULL),
                                     METHOD("revoke", slot_revoke, METH_NOARGS, NULL),
                                     {0}};

PyType_Spec slot_spec =
    TYPE_SPEC("Slot", sizeof(Slot), Py_TPFLAGS_BASETYPE, SLOT(Py_tp_new, slot_new),
              SLOT(Py_tp_dealloc, slot_dealloc), SLOT(Py_tp_methods, slot_methods));
