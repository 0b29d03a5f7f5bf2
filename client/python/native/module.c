/* The module itself. */
#include "client/python/native/binding.h"

#include <pthread.h>

static void count_fork(void)
{
    rkv_py_forks++;
}

static bool add_members(PyObject *module)
{
    /* clang-format off */
#define CONSTANT(name) {#name, RKV_##name}
    /* clang-format on */
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        CONSTANT(NO_SPIN),    CONSTANT(NO_TOKEN_CACHE),  CONSTANT(LAZY_CONNECT),
        CONSTANT(FAIL_FAST),  CONSTANT(OP_GET),          CONSTANT(OP_EXISTS),
        CONSTANT(OP_PUT),     CONSTANT(OP_DELETE),       CONSTANT(OP_INCREMENT),
        CONSTANT(OP_EXPIRE),  CONSTANT(IF_ABSENT),       CONSTANT(IF_PRESENT),
        CONSTANT(IF_VERSION), CONSTANT(IF_CHANGED),      CONSTANT(KEEP_TTL),
        CONSTANT(RANGE),      CONSTANT(SCAN_ANY_ORDER),  CONSTANT(SCAN_KEYS_ONLY),
        CONSTANT(OK),         CONSTANT(NOT_FOUND),       CONSTANT(CONDITION_FAILED),
        CONSTANT(UNCHANGED),  CONSTANT(VALUE_BYTES_MAX), CONSTANT(OP_PIN),
        CONSTANT(HASH),
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(constants); i++) {
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return false;
    }
    rkv_py_connection_type.tp_methods = rkv_py_connection_methods;
    return PyModule_AddStringConstant(module, "VERSION", rkv_version()) == 0 &&
           PyModule_AddIntConstant(module, "FOR_PUT", RKV_PY_FOR_PUT) == 0 &&
           PyModule_AddIntConstant(module, "FOR_GET", RKV_PY_FOR_GET) == 0 &&
           PyModule_AddIntConstant(module, "FOR_REGISTER", RKV_PY_FOR_REGISTER) == 0 &&
           PyModule_AddIntConstant(module, "NESTING_MAX", RKV_PY_NESTING_MAX) == 0 &&
           rkv_py_add_hold_type(module) && PyModule_AddType(module, &rkv_py_connection_type) == 0 &&
           PyModule_AddType(module, &rkv_py_batch_type) == 0 &&
           PyModule_AddType(module, &rkv_py_watch_type) == 0 &&
           PyModule_AddType(module, &rkv_py_scan_type) == 0;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"read_dlpack", rkv_py_read_dlpack, METH_O, "read_dlpack(capsule, /)\n--\n\n"},
        {"copy_strided", rkv_py_copy_strided, METH_VARARGS,
         "copy_strided(address, item_bytes, shape, strides, packed, packing, /)\n--\n\n"},
        {"pack_hash", rkv_py_pack_hash, METH_VARARGS, "pack_hash(names, values, /)\n--\n\n"},
        {"unpack_hash", rkv_py_unpack_hash, METH_O, "unpack_hash(packed, /)\n--\n\n"},
        {"find_fields", rkv_py_find_fields, METH_VARARGS, "find_fields(packed, names, /)\n--\n\n"},
        {"extents_are_apart", rkv_py_extents_are_apart, METH_O,
         "extents_are_apart(extents, /)\n--\n\n"},
        {0},
    };
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "rdmakv._native", .m_doc = "The compiled part of rdmakv.",
        .m_size = -1,          .m_methods = functions,
    };
    if (pthread_atfork(NULL, NULL, count_fork) != 0)
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && !add_members(module))
        Py_CLEAR(module);
    return module;
}
