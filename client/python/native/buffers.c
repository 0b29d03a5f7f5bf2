/* Python objects as keys, and values as Python objects. */
#include "client/python/native/binding.h"

/* Getting the GIL back can take milliseconds, so a short copy keeps it. */
#define LONG_COPY_BYTES ((size_t)256 << 10)

bool rkv_py_key(PyObject *object, struct rkv_bytes *key)
{
    Py_ssize_t size = 0;
    if (PyUnicode_Check(object)) {
        key->data = PyUnicode_AsUTF8AndSize(object, &size);
    } else if (PyBytes_Check(object)) {
        key->data = PyBytes_AS_STRING(object);
        size = PyBytes_GET_SIZE(object);
    } else {
        PyErr_Format(PyExc_TypeError, "a key is str or bytes, not %s", Py_TYPE(object)->tp_name);
        return false;
    }
    key->size = (size_t)size;
    return key->data != NULL;
}

PyObject *rkv_py_bytes(struct rkv_bytes bytes)
{
    if (bytes.size < LONG_COPY_BYTES)
        return PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size);
    PyObject *copy = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes.size);
    if (!copy)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    memcpy(PyBytes_AS_STRING(copy), bytes.data, bytes.size);
    PyEval_RestoreThread(thread);
    return copy;
}
