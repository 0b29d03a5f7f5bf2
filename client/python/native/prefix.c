/* One question about a deletion by prefix. Python keeps the struct between them, as a bytearray. */
#include "client/python/native/binding.h"

PyObject *rkv_py_delete_prefix(struct rkv_py_connection *connection, PyObject *arguments)
{
    struct rkv_deletion deletion = RKV_DELETION_INIT;
    PyObject *prefix, *state;
    if (!PyArg_ParseTuple(arguments, "OY", &prefix, &state))
        return NULL;
    if (PyByteArray_GET_SIZE(state) == sizeof deletion)
        memcpy(&deletion, PyByteArray_AS_STRING(state), sizeof deletion);
    deletion.size = sizeof deletion;
    struct rkv_client *client =
        rkv_py_key(prefix, &deletion.prefix) ? rkv_py_enter(connection) : NULL;
    if (!client)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_delete_prefix(client, &deletion, 0);
    PyEval_RestoreThread(thread);
    rkv_py_leave(connection);
    /* After a failure too, since other shards may have answered. */
    if (PyByteArray_Resize(state, sizeof deletion) < 0)
        return NULL;
    memcpy(PyByteArray_AS_STRING(state), &deletion, sizeof deletion);
    if ((status != RKV_OK && status != RKV_BUSY) || PyErr_Occurred())
        return rkv_py_raise(status, rkv_last_error());
    return Py_BuildValue("NK", PyBool_FromLong(status == RKV_OK),
                         (unsigned long long)deletion.deleted);
}
