/* Listing and changing the namespaces. */
#include "client/python/native/binding.h"

static PyObject *tuple_of(const struct rkv_namespace *one)
{
    return Py_BuildValue("sINHKKKKKK", one->name, one->id, PyBool_FromLong(one->settled),
                         one->shards, (unsigned long long)one->memory_bytes,
                         (unsigned long long)one->used_bytes, (unsigned long long)one->keys,
                         (unsigned long long)one->hits, (unsigned long long)one->misses,
                         (unsigned long long)one->evictions);
}

PyObject *rkv_py_list_namespaces(struct rkv_py_connection *connection, PyObject *Py_UNUSED(unused))
{
    struct rkv_client *client = rkv_py_enter(connection);
    if (!client)
        return NULL;
    const struct rkv_namespace *namespaces;
    size_t count;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_list_namespaces(client, &namespaces, &count);
    PyEval_RestoreThread(thread);
    PyObject *list = status == RKV_OK && !PyErr_Occurred() ? PyList_New((Py_ssize_t)count)
                                                           : rkv_py_raise(status, rkv_last_error());
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = tuple_of(&namespaces[i]);
        if (item)
            PyList_SET_ITEM(list, (Py_ssize_t)i, item);
        else
            Py_CLEAR(list);
    }
    rkv_py_leave(connection);
    return list;
}

PyObject *rkv_py_change_namespace(struct rkv_py_connection *connection, PyObject *arguments)
{
    const char *action, *name, *other;
    unsigned long long bytes;
    if (!PyArg_ParseTuple(arguments, "sssK", &action, &name, &other, &bytes))
        return NULL;
    struct rkv_client *client = rkv_py_enter(connection);
    if (!client)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status =
        strcmp(action, "create") == 0   ? rkv_create_namespace(client, name, bytes)
        : strcmp(action, "resize") == 0 ? rkv_resize_namespace(client, name, bytes)
        : strcmp(action, "swap") == 0   ? rkv_swap_namespaces(client, name, other)
                                        : rkv_drop_namespace(client, name);
    PyEval_RestoreThread(thread);
    rkv_py_leave(connection);
    bool unmet = status == RKV_CONDITION_FAILED || status == RKV_NOT_FOUND;
    /* As for a key: one that exists already, or is gone already, is an answer and no error. */
    bool is_answer = strcmp(action, "create") == 0 || strcmp(action, "drop") == 0;
    if ((status == RKV_OK || (unmet && is_answer)) && !PyErr_Occurred())
        return PyBool_FromLong(status == RKV_OK);
    return rkv_py_raise(unmet ? RKV_INVALID : status, rkv_last_error());
}
