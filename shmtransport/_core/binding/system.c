/* Module functions that cannot be written in Python: system calls that some or all builds of it
 * lack, and two that control the interpreter. */
#include "binding.h"

#include <ifaddrs.h>
#include <linux/memfd.h>
#include <net/if.h>
#include <netdb.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "../socket/tcp.h"

static PyObject *descriptor_or_error(int descriptor) {
    descriptor = shmt_above_stdio(descriptor);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

static PyObject *above_stdio(PyObject *Py_UNUSED(module), PyObject *descriptor) {
    int number = PyObject_AsFileDescriptor(descriptor);
    return number < 0 ? NULL : descriptor_or_error(number);
}

static PyObject *create_memfd(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    unsigned flags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
    return descriptor_or_error((int)syscall(SYS_memfd_create, "shmtransport", flags));
}

static PyObject *create_eventfd(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return descriptor_or_error(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

static PyObject *interface_addresses(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    struct ifaddrs *all;
    if (getifaddrs(&all)) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *found = PyList_New(0);
    for (struct ifaddrs *each = all; found && each; each = each->ifa_next) {
        int family = each->ifa_addr && each->ifa_flags & IFF_UP ? each->ifa_addr->sa_family : 0;
        socklen_t size =
            family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
        char host[NI_MAXHOST];
        if ((family != AF_INET && family != AF_INET6) ||
            getnameinfo(each->ifa_addr, size, host, sizeof host, NULL, 0, NI_NUMERICHOST))
            continue;
        append(&found, Py_BuildValue("NN", PyUnicode_DecodeFSDefault(each->ifa_name),
                                     PyUnicode_DecodeFSDefault(host)));
    }
    freeifaddrs(all);
    return found;
}

static PyObject *prepare_tcp(PyObject *Py_UNUSED(module), PyObject *sock) {
    int socket = PyObject_AsFileDescriptor(sock);
    if (socket < 0) return NULL;
    if (shmt_tcp_prepare(socket)) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *mapped_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromSize_t(shmt_mapped_bytes() + pool_bytes);
}

/* The same loop in Python could be interrupted between two iterations. */
static PyObject *complete(PyObject *Py_UNUSED(module), PyObject *step) {
    PyObject *type = NULL, *value = NULL, *traceback = NULL, *result;
    while (!(result = PyObject_CallNoArgs(step)) && !PyErr_ExceptionMatches(PyExc_Exception)) {
        if (type)
            PyErr_Clear();
        else
            PyErr_Fetch(&type, &value, &traceback);
    }
    if (!type) return result;
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
    return NULL;
}

static int exit_status;

static void exit_with_status(void) { exit(exit_status); }

/* An atexit handler's SystemExit is ignored, and os._exit would leave files unflushed. */
static PyObject *fail_at_exit(PyObject *Py_UNUSED(module), PyObject *status) {
    if (!exit_status) Py_AtExit(exit_with_status);
    exit_status = (int)PyLong_AsLong(status);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef system_functions[] = {
    {"above_stdio", above_stdio, METH_O, NULL},
    {"create_memfd", create_memfd, METH_NOARGS, NULL},
    {"create_eventfd", create_eventfd, METH_NOARGS, NULL},
    {"interface_addresses", interface_addresses, METH_NOARGS, NULL},
    {"prepare_tcp", prepare_tcp, METH_O, NULL},
    {"mapped_bytes", mapped_bytes, METH_NOARGS, NULL},
    {"complete", complete, METH_O, NULL},
    {"fail_at_exit", fail_at_exit, METH_O, NULL},
    {0},
};
