/* Daemon GPU memory for PyTorch's caching allocator.
 *
 * PyTorch calls these with its allocator's lock held, which other threads take while they hold the
 * GIL. So they cannot be written in Python.
 */
#include "python/native/native.h"

#include <stdatomic.h>

/* Never freed, since PyTorch may give memory back at any time. */
struct source {
    __typeof__(gradbus_alloc) *alloc;
    __typeof__(gradbus_free) *free;
    gradbus_client *client;
    const struct source *earlier;
};

static const struct source *_Atomic newest;
static const struct source *_Atomic chosen;

static void *allocate(size_t bytes, int device, UNUSED void *stream) {
    const struct source *source = atomic_load_explicit(&chosen, memory_order_acquire);
    void *address = NULL;
    return source->alloc(source->client, bytes, device, &address) == 0 ? address : NULL;
}

/* A client refuses another's buffer. */
static void release(void *address, UNUSED size_t bytes, UNUSED int device, UNUSED void *stream) {
    const struct source *source = atomic_load_explicit(&newest, memory_order_acquire);
    while (source && source->free(source->client, address) != 0)
        source = source->earlier;
}

PyObject *allocator_choose(UNUSED PyObject *module, PyObject *arguments) {
    PyObject *given[3];
    if (!PyArg_ParseTuple(arguments, "OOO", &given[0], &given[1], &given[2]))
        return NULL;
    const struct source wanted = {PyLong_AsVoidPtr(given[0]), PyLong_AsVoidPtr(given[1]),
                                  PyLong_AsVoidPtr(given[2]),
                                  atomic_load_explicit(&newest, memory_order_relaxed)};
    if (PyErr_Occurred())
        return NULL;
    const struct source *source = wanted.earlier;
    while (source && source->client != wanted.client)
        source = source->earlier;
    if (!source) {
        struct source *added = malloc(sizeof *added);
        if (!added)
            return PyErr_NoMemory();
        *added = wanted;
        source = added;
        atomic_store_explicit(&newest, source, memory_order_release);
    }
    atomic_store_explicit(&chosen, source, memory_order_release);
    return Py_BuildValue("NN", PyLong_FromVoidPtr(allocate), PyLong_FromVoidPtr(release));
}
