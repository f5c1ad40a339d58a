/* What the extension's files share. One binary serves every Python from 3.11 on. */
#pragma once

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <gradbus.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

/* A C-contiguous array in memory that `owner` keeps alive. */
struct array {
    PyObject base;
    PyObject *owner;
    void *data;
    int device, dimensions;
    Py_ssize_t bytes, shape[GRADBUS_MAX_DIMENSIONS], strides[GRADBUS_MAX_DIMENSIONS];
    unsigned char code, size; /* DLPack's kind of element, and its bytes */
    char format[2];           /* the buffer protocol's */
};

/* Takes the address of gradbus_allreduce, the `users` and `open_address` of a group's Handle, and
 * the data's address, count, type and operator. */
PyObject *allreduce_in_place(PyObject *module, PyObject *const *arguments, Py_ssize_t given);

/* Takes the addresses of gradbus_alloc, gradbus_free and a client that lasts for good. Gives those
 * of a pluggable allocator's two functions, which use that client until another is chosen. */
PyObject *allocator_choose(PyObject *module, PyObject *arguments);

extern PyType_Spec array_spec;
PyObject *array_address_of(PyObject *module, PyObject *exporter);

PyObject *dlpack_export(PyObject *array, PyObject *is_versioned);
/* Gives (address, count, code, bits, device, is_contiguous, is_writable), and leaves the capsule
 * unused, so that it goes on holding the memory. */
PyObject *dlpack_read(PyObject *module, PyObject *capsule);

/* Takes how many calls to keep. Only the first time counts. */
PyObject *calls_reserve(PyObject *module, PyObject *count);
/* Keeps five objects with the time, the thread and its stack, and gives the call's number. */
PyObject *calls_add(PyObject *module, PyObject *const *arguments, Py_ssize_t given);
/* Takes a call's number, and an object. */
PyObject *calls_set_state(PyObject *module, PyObject *const *arguments, Py_ssize_t given);
/* The oldest first: (the five objects, state, number, time_ns, thread, [(code, offset)]). */
PyObject *calls_list(PyObject *module, PyObject *nothing);

/* Takes the offsets as an array of ints, the type of code objects, and [(folder, owner)]. */
PyObject *frames_set_layout(PyObject *module, PyObject *arguments);
/* The 256 bytes at any address, with zeros for those that cannot be read. */
PyObject *frames_peek(PyObject *module, PyObject *address);
PyObject *frames_thread_state(PyObject *module, PyObject *nothing);

/* Takes the addresses of gradbus_locate_with and gradbus_site, and whether frames can be read. */
PyObject *sites_install(PyObject *module, PyObject *arguments);
/* The number of the site that a call would have now, for a thread that makes it later. */
PyObject *sites_here(PyObject *module, PyObject *nothing);
/* Takes such a number, or 0, for this thread's calls that have no site. Gives the one before. */
PyObject *sites_lend(PyObject *module, PyObject *site);
/* As the daemon would get it. */
PyObject *sites_read_own_stack(PyObject *module, PyObject *nothing);

/* Gives (status, the failure's text, the daemon's instance or 0, whether it is in a cluster). */
PyObject *service_find(PyObject *module, PyObject *nothing);

/* Takes the address of gradbus_interrupt_if, and whether SIGINT has Python's own handler. */
PyObject *signals_watch(PyObject *module, PyObject *arguments);
/* For a thread that waits on the main thread's behalf. */
PyObject *signals_watch_here(PyObject *module, PyObject *nothing);
/* Python code is running, so any Ctrl-C so far has been seen. */
PyObject *signals_answer(PyObject *module, PyObject *nothing);
