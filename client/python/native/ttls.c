/* A batch's TTLs: one for each key, and the renewals that its reads call for. */
#include "client/python/native/binding.h"

PyObject *rkv_py_set_ttls(struct rkv_py_batch *batch, PyObject *ttls_ms)
{
    if (batch->started || !PyTuple_Check(ttls_ms) ||
        (size_t)PyTuple_GET_SIZE(ttls_ms) != batch->count) {
        PyErr_SetString(PyExc_TypeError, "a Batch that has not run takes a TTL for each key");
        return NULL;
    }
    for (size_t i = 0; i < batch->count; i++) {
        batch->ops[i].ttl_ms = PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(ttls_ms, i));
        if (PyErr_Occurred())
            return NULL;
    }
    Py_RETURN_NONE;
}

/* It takes `ops`, whose keys are among those of `reads`. */
static PyObject *make_batch(struct rkv_py_batch *reads, struct rkv_op *ops, size_t count)
{
    struct rkv_py_batch *made = (struct rkv_py_batch *)PyType_GenericAlloc(Py_TYPE(reads), 0);
    if (!made) {
        PyMem_Free(ops);
        return NULL;
    }
    for (size_t i = 0; i < count; i++)
        ops[i].result.status = RKV_CANCELLED; /* Whatever does not run must not look done. */
    made->ops = ops;
    made->count = count;
    made->keys = Py_NewRef(reads->keys); /* only to keep the bytes alive */
    made->row_bytes = -1;
    return (PyObject *)made;
}

PyObject *rkv_py_renewals(struct rkv_py_batch *batch, PyObject *arguments)
{
    unsigned long long ttl_ms;
    int chain, leading;
    if (!PyArg_ParseTuple(arguments, "Kpp", &ttl_ms, &chain, &leading))
        return NULL;
    size_t count = 0, planned = 0;
    while (count < batch->count && (!leading || batch->ops[count].result.status == RKV_OK))
        count++;
    struct rkv_op *ops = PyMem_New(struct rkv_op, count);
    if (!ops)
        return PyErr_NoMemory();
    enum rkv_status status =
        rkv_plan_renewals(batch->ops, count, ttl_ms, chain ? RKV_RENEW_CHAIN : 0, ops, &planned);
    if (status == RKV_OK && planned > 0)
        return make_batch(batch, ops, planned);
    PyMem_Free(ops);
    return rkv_py_none_or_raise(status);
}
