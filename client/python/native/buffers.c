/* Python objects as keys and as memory, and values as Python objects. */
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

/* Field names stand between colons, and may hold any letter. */
static bool holds_objects(const char *format)
{
    for (bool in_name = false; format && *format; format++) {
        in_name ^= *format == ':';
        if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

static bool view_of_buffer(PyObject *object, bool writable, Py_buffer *view)
{
    /* NumPy has no format for some types, such as datetime64. */
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear();
        if (PyObject_GetBuffer(object, view, PyBUF_STRIDES) < 0)
            return false;
    }
    const char *name = Py_TYPE(object)->tp_name;
    if (!PyBuffer_IsContiguous(view, 'C'))
        PyErr_Format(PyExc_ValueError,
                     "the %s is not C-contiguous; numpy.ascontiguousarray() makes one that is",
                     name);
    else if (writable && view->readonly)
        PyErr_Format(PyExc_TypeError, "the %s is read-only, so no value can go into it", name);
    else if (holds_objects(view->format))
        PyErr_Format(PyExc_TypeError, "the %s holds Python objects, not their bytes", name);
    else
        return true;
    PyBuffer_Release(view);
    return false;
}

bool rkv_py_view(PyObject *object, bool writable, Py_buffer *view)
{
    if (PyObject_CheckBuffer(object))
        return view_of_buffer(object, writable, view);
    PyObject *tensors = PyImport_ImportModule("rdmakv._tensors");
    PyObject *buffer = tensors ? PyObject_CallMethod(tensors, "bytes_of", "(O)", object) : NULL;
    bool held = buffer && view_of_buffer(buffer, writable, view);
    Py_XDECREF(buffer);
    Py_XDECREF(tensors);
    return held;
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
