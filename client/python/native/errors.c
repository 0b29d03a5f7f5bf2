/* The way from a status to an exception. */
#include "client/python/native/binding.h"

PyObject *rkv_py_text(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

PyObject *rkv_py_raise(enum rkv_status status, const char *message)
{
    if (PyErr_Occurred())
        return NULL;
    PyObject *text = rkv_py_text(message);
    PyObject *errors = text ? PyImport_ImportModule("rdmakv.errors") : NULL;
    PyObject *error =
        errors ? PyObject_CallMethod(errors, "_from_status", "iO", status, text) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(text);
    return NULL;
}

PyObject *rkv_py_none_or_raise(enum rkv_status status)
{
    if (status != RKV_OK || PyErr_Occurred())
        return rkv_py_raise(status, rkv_last_error());
    Py_RETURN_NONE;
}
