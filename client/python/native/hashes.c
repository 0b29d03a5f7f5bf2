/* Hashes between their packed form and Python's. */
#include "client/python/native/binding.h"

static bool take_part(PyObject *object, struct rkv_bytes *bytes)
{
    if (PyUnicode_Check(object) || PyBytes_Check(object))
        return rkv_py_key(object, bytes);
    PyErr_Format(PyExc_TypeError, "a field's name or value is str or bytes, not %s",
                 Py_TYPE(object)->tp_name);
    return false;
}

/* A field for each name, with the value at the same place unless `values` is NULL. They point into
 * the tuples' items, and are for PyMem_Free(). */
static struct rkv_field *take_fields(PyObject *names, PyObject *values)
{
    Py_ssize_t count = PyTuple_GET_SIZE(names);
    struct rkv_field *fields = PyMem_Calloc((size_t)count + 1, sizeof *fields);
    if (!fields)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; fields && i < count; i++) {
        PyObject *value = values ? PyTuple_GetItem(values, i) : NULL;
        if (PyErr_Occurred() || !take_part(PyTuple_GET_ITEM(names, i), &fields[i].name) ||
            (value && !take_part(value, &fields[i].value))) {
            PyMem_Free(fields);
            return NULL;
        }
    }
    return fields;
}

static PyObject *copy_of(struct rkv_bytes bytes)
{
    return bytes.data ? PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size)
                      : Py_NewRef(Py_None);
}

PyObject *rkv_py_pack_hash(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *names, *values;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &names, &PyTuple_Type, &values))
        return NULL;
    struct rkv_field *fields = take_fields(names, values);
    if (!fields)
        return NULL;
    struct rkv_buffer packed;
    enum rkv_status status = rkv_pack_hash(fields, (size_t)PyTuple_GET_SIZE(names), &packed);
    PyMem_Free(fields);
    if (status != RKV_OK)
        return rkv_py_raise(status, rkv_last_error());
    PyObject *copy = copy_of((struct rkv_bytes){packed.data, packed.size});
    free(packed.data);
    return copy;
}

static PyObject *dict_of(const struct rkv_field *fields, size_t count)
{
    PyObject *dict = PyDict_New();
    for (size_t i = 0; dict && i < count; i++) {
        PyObject *name = copy_of(fields[i].name), *value = copy_of(fields[i].value);
        if (!name || !value || PyDict_SetItem(dict, name, value) < 0)
            Py_CLEAR(dict);
        Py_XDECREF(name);
        Py_XDECREF(value);
    }
    return dict;
}

PyObject *rkv_py_unpack_hash(PyObject *Py_UNUSED(module), PyObject *object)
{
    struct rkv_bytes packed;
    size_t count = 0;
    if (!rkv_py_key(object, &packed))
        return NULL;
    struct rkv_field few[64], *fields = few;
    enum rkv_status status = rkv_unpack_hash(packed, few, Py_ARRAY_LENGTH(few), &count);
    if (status == RKV_BUFFER_TOO_SMALL) {
        fields = PyMem_New(struct rkv_field, count);
        if (!fields)
            return PyErr_NoMemory();
        status = rkv_unpack_hash(packed, fields, count, &count);
    }
    PyObject *dict =
        status == RKV_OK ? dict_of(fields, count) : rkv_py_raise(status, rkv_last_error());
    if (fields != few)
        PyMem_Free(fields);
    return dict;
}

/* A tuple, which unlike a list can be made first: that may run the collector, and so other threads.
 */
static bool fill_values(PyObject *values, const struct rkv_field *fields)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(values); i++) {
        PyObject *value = copy_of(fields[i].value);
        if (!value)
            return false;
        PyTuple_SET_ITEM(values, i, value);
    }
    return true;
}

/* Takes the reference to `values`, and frees the fields. */
static PyObject *end_search(enum rkv_status status, PyObject *values, struct rkv_field *fields)
{
    if (status == RKV_NOT_FOUND && !PyErr_Occurred())
        Py_SETREF(values, Py_NewRef(Py_None));
    else if (status != RKV_OK || PyErr_Occurred() || !fill_values(values, fields))
        Py_SETREF(values, rkv_py_raise(status, rkv_last_error()));
    PyMem_Free(fields);
    return values;
}

/* Parses bytes and a tuple of names. Returns their fields, and an empty tuple for the values. */
static struct rkv_field *begin_search(PyObject *arguments, struct rkv_bytes *bytes,
                                      PyObject **values)
{
    PyObject *first, *names;
    if (!PyArg_ParseTuple(arguments, "OO!", &first, &PyTuple_Type, &names) ||
        !rkv_py_key(first, bytes) || !(*values = PyTuple_New(PyTuple_GET_SIZE(names))))
        return NULL;
    struct rkv_field *fields = take_fields(names, NULL);
    if (!fields)
        Py_DECREF(*values);
    return fields;
}

PyObject *rkv_py_find_fields(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    struct rkv_bytes packed;
    PyObject *values;
    struct rkv_field *fields = begin_search(arguments, &packed, &values);
    if (!fields)
        return NULL;
    return end_search(rkv_find_fields(packed, fields, (size_t)PyTuple_GET_SIZE(values)), values,
                      fields);
}

PyObject *rkv_py_get_fields(struct rkv_py_connection *connection, PyObject *arguments)
{
    struct rkv_bytes key;
    PyObject *values;
    struct rkv_field *fields = begin_search(arguments, &key, &values);
    if (!fields)
        return NULL;
    struct rkv_client *client = rkv_py_enter(connection);
    if (!client)
        return end_search(RKV_CANCELLED, values, fields);
    size_t count = (size_t)PyTuple_GET_SIZE(values);
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_get_fields(client, key, fields, count);
    PyEval_RestoreThread(thread);
    values = end_search(status, values, fields);
    rkv_py_leave(connection);
    return values;
}
