/* Buffers as arrays of numbers. Calls that return an int give -1 with an exception set. */
#ifndef SHMT_ARRAYS_H
#define SHMT_ARRAYS_H

#include "binding.h"

#include "../collectives/kernels.h"

int parse_op(PyObject *name);
int parse_dtype(PyObject *name);
/* Takes the view of a buffer of whole items, and returns their dtype. `dtype` may be None. */
int view_array(PyObject *buffer, Py_buffer *view, int flags, PyObject *dtype);
int check_whole_items(const Py_buffer *view, shmt_dtype);
shmt_kernel kernel_for(shmt_op, shmt_dtype); /* NULL with an exception set */
/* An output may start where an input does; any other overlap would change what is yet to be read.
 */
int check_overlap(const Py_buffer *output, const Py_buffer *input);
void release_views(Py_buffer *views, Py_ssize_t count);

/* Adds `combine`, `convert` and the like. */
int add_array_functions(PyObject *module);

#endif
