/* The part of the package that ctypes cannot do safely or quickly. */
#include "python/native/native.h"

static PyMethodDef functions[] = {
    {"allreduce", (PyCFunction)(void (*)(void))allreduce_in_place, METH_FASTCALL, NULL},
    {"choose_allocator", allocator_choose, METH_VARARGS, NULL},
    {"reserve_calls", calls_reserve, METH_O, NULL},
    {"add_call", (PyCFunction)(void (*)(void))calls_add, METH_FASTCALL, NULL},
    {"set_call_state", (PyCFunction)(void (*)(void))calls_set_state, METH_FASTCALL, NULL},
    {"list_calls", calls_list, METH_NOARGS, NULL},
    {"address_of", array_address_of, METH_O, NULL},
    {"read_capsule", dlpack_read, METH_O, NULL},
    {"set_frame_layout", frames_set_layout, METH_VARARGS, NULL},
    {"peek", frames_peek, METH_O, NULL},
    {"thread_state", frames_thread_state, METH_NOARGS, NULL},
    {"install_sites", sites_install, METH_VARARGS, NULL},
    {"site_here", sites_here, METH_NOARGS, NULL},
    {"lend_site", sites_lend, METH_O, NULL},
    {"read_own_stack", sites_read_own_stack, METH_NOARGS, NULL},
    {"find_service", service_find, METH_NOARGS, NULL},
    {"watch_signals", signals_watch, METH_VARARGS, NULL},
    {"watch_signals_here", signals_watch_here, METH_NOARGS, NULL},
    {"answer_signals", signals_answer, METH_NOARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gradbus._native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&array_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Memory", type) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
