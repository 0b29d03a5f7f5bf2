/* Operations of one kind on many keys, with all that they point to held until they have ended. */
#include "client/python/native/binding.h"

/* ---- Making */

static bool take_keys(struct rkv_py_batch *self, PyObject *keys, const struct rkv_op *model)
{
    if (PyUnicode_Check(keys) || PyBytes_Check(keys)) {
        PyErr_SetString(PyExc_TypeError, "a batch takes a list of keys, not one key");
        return false;
    }
    self->keys = PySequence_Tuple(keys);
    if (!self->keys)
        return false;
    size_t count = (size_t)PyTuple_GET_SIZE(self->keys);
    self->ops = PyMem_New(struct rkv_op, count);
    if (!self->ops) {
        PyErr_NoMemory();
        return false;
    }
    self->count = count;
    for (size_t i = 0; i < count; i++) {
        self->ops[i] = *model;
        if (!rkv_py_key(PyTuple_GET_ITEM(self->keys, i), &self->ops[i].key))
            return false;
    }
    return true;
}

/* The "K" format would wrap a negative number round. */
static int to_unsigned(PyObject *object, void *number)
{
    PyObject *integer = PyNumber_Index(object);
    if (!integer)
        return 0;
    *(uint64_t *)number = PyLong_AsUnsignedLongLong(integer);
    Py_DECREF(integer);
    return !PyErr_Occurred();
}

static PyObject *make(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    /* Whatever does not run must not look done. */
    struct rkv_op model = {.size = sizeof model, .result.status = RKV_CANCELLED};
    PyObject *keys, *data = Py_None;
    int kind;
    long long delta = 0;
    if (!PyArg_ParseTuple(arguments, "iO|OIO&O&LO&O&", &kind, &keys, &data, &model.flags,
                          to_unsigned, &model.version, to_unsigned, &model.ttl_ms, &delta,
                          to_unsigned, &model.offset, to_unsigned, &model.length))
        return NULL;
    model.kind = (enum rkv_op_kind)kind;
    model.delta = delta;
    struct rkv_py_batch *self = (struct rkv_py_batch *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->row_bytes = -1;
    self->fills = kind == RKV_OP_GET && data != Py_None;
    bool made = take_keys(self, keys, &model);
    if (made && (self->fills || kind == RKV_OP_PUT))
        made = rkv_py_parts_take(self, data);
    if (!made)
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* ---- Running */

struct rkv_py_batch *rkv_py_batch_start(PyObject *object)
{
    struct rkv_py_batch *batch = (struct rkv_py_batch *)object;
    if (!Py_IS_TYPE(object, &rkv_py_batch_type) || batch->started) {
        PyErr_SetString(PyExc_TypeError, "this takes a Batch that has not run");
        return NULL;
    }
    batch->started = true;
    return batch;
}

/* It copies before it makes the list, which could run the collector, and so another thread. */
static PyObject *copy_values(const struct rkv_py_batch *self)
{
    PyObject **copies = PyMem_New(PyObject *, self->count);
    size_t copied = 0;
    for (; copies && copied < self->count; copied++) {
        const struct rkv_result *result = &self->ops[copied].result;
        copies[copied] =
            result->status == RKV_OK ? rkv_py_bytes(result->value) : Py_NewRef(Py_None);
        if (!copies[copied])
            break;
    }
    PyObject *values = copies && copied == self->count ? PyList_New((Py_ssize_t)copied) : NULL;
    for (size_t i = 0; i < copied; i++) {
        if (values)
            PyList_SET_ITEM(values, (Py_ssize_t)i, copies[i]);
        else
            Py_DECREF(copies[i]);
    }
    PyMem_Free(copies);
    return values;
}

void rkv_py_batch_end(struct rkv_py_batch *batch, enum rkv_status status, const char *message)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    /* After a failure too: the hits that come before it in a chain are of use. */
    if (!batch->memories && (batch->count == 0 || batch->ops->kind == RKV_OP_GET)) {
        batch->values = copy_values(batch);
        if (!batch->values) {
            PyErr_Clear();
            status = RKV_NO_RESOURCES;
            message = "no memory for the values";
        }
    }
    batch->status = status;
    if (status != RKV_OK)
        batch->message = PyBytes_FromString(message);
    PyErr_Clear(); /* With no memory for the message, the status speaks alone. */
    rkv_py_parts_deliver(batch);
    rkv_py_parts_release(batch);
    PyErr_Restore(type, error, traceback);
}

void rkv_py_batch_abandon(struct rkv_py_batch *batch, bool submitted, const char *message)
{
    /* RKV_CANCELLED promises that nothing was applied, which a submitted write cannot. */
    bool writes =
        batch->count > 0 && batch->ops->kind != RKV_OP_GET && batch->ops->kind != RKV_OP_EXISTS;
    enum rkv_status status = submitted && writes ? RKV_OUTCOME_UNKNOWN : RKV_CANCELLED;
    /* An operation in flight says RKV_OK, and a get has its size before it has its bytes. */
    for (size_t i = 0; i < batch->count; i++)
        batch->ops[i].result = (struct rkv_result){.status = status};
    rkv_py_batch_end(batch, status, message);
}

static PyObject *discard(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    if (!self->started) {
        self->started = true;
        rkv_py_batch_abandon(self, false, "the batch did not start");
    }
    Py_RETURN_NONE;
}

static PyObject *time_out(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    if (!rkv_py_batch_start((PyObject *)self))
        return NULL;
    for (size_t i = 0; i < self->count; i++)
        self->ops[i].result.status = RKV_TIMEOUT;
    rkv_py_batch_end(self, RKV_TIMEOUT, "the call's time ran out before all its keys were sent");
    Py_RETURN_NONE;
}

static PyObject *set_timeout(struct rkv_py_batch *self, PyObject *timeout_ms)
{
    return PyArg_Parse(timeout_ms, "I", &self->timeout_ms) ? Py_NewRef(Py_None) : NULL;
}

static void dealloc(struct rkv_py_batch *self)
{
    rkv_py_parts_release(self);
    PyMem_Free(self->parts.buffers);
    PyMem_Free(self->memories);
    PyMem_Free(self->ops);
    Py_XDECREF(self->keys);
    Py_XDECREF(self->values);
    Py_XDECREF(self->message);
    Py_XDECREF(self->rejection);
    Py_TYPE(self)->tp_free(self);
}

/* ---- Results */

static void raise_rejection(struct rkv_py_batch *self)
{
    /* Not kept, or its traceback would make a cycle that the collector cannot see. */
    PyErr_SetObject((PyObject *)Py_TYPE(self->rejection), self->rejection);
    Py_CLEAR(self->rejection);
}

static bool succeeded(struct rkv_py_batch *self)
{
    if (rkv_py_is_interrupt(self->rejection)) {
        raise_rejection(self);
        return false;
    }
    if (self->status == RKV_OK)
        return true;
    rkv_py_raise(self->status,
                 self->message ? PyBytes_AS_STRING(self->message) : rkv_status_text(self->status));
    return false;
}

static PyObject *check(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    return succeeded(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *check_fit(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    if (!self->rejection)
        Py_RETURN_NONE;
    raise_rejection(self);
    return NULL;
}

static PyObject *found(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    return self->values ? Py_NewRef(self->values) : PyErr_NoMemory();
}

static PyObject *values(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    if (!succeeded(self))
        return NULL;
    return self->values ? Py_NewRef(self->values)
                        : rkv_py_raise(RKV_INVALID, "the batch has fetched no values");
}

static PyObject *first(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    if (!succeeded(self))
        return NULL;
    if (self->count == 0)
        return rkv_py_raise(RKV_INVALID, "the batch is empty");
    const struct rkv_result *result = &self->ops->result;
    return Py_BuildValue("iKKKL", result->status, (unsigned long long)result->value_size,
                         (unsigned long long)result->version, (unsigned long long)result->ttl_ms,
                         (long long)result->counter);
}

static bool is_filled(const struct rkv_op *op)
{
    return op->buffer_count == 0 || op->result.value.size == rkv_py_room(op);
}

static PyObject *done(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New((Py_ssize_t)self->count);
    for (size_t i = 0; list && i < self->count; i++) {
        const struct rkv_op *op = &self->ops[i];
        PyList_SET_ITEM(list, (Py_ssize_t)i,
                        PyBool_FromLong(op->result.status == RKV_OK && is_filled(op)));
    }
    return list;
}

static PyObject *statuses(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)self->count);
    for (size_t i = 0; bytes && i < self->count; i++)
        PyBytes_AS_STRING(bytes)[i] = (char)self->ops[i].result.status;
    return bytes;
}

/* A run of equal sizes shares one object. */
static PyObject *found_sizes(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New((Py_ssize_t)self->count);
    PyObject *number = NULL;
    size_t last_size = 0;
    for (size_t i = 0; list && i < self->count; i++) {
        const struct rkv_result *result = &self->ops[i].result;
        if (result->status != RKV_OK) {
            PyList_SET_ITEM(list, (Py_ssize_t)i, Py_NewRef(Py_None));
            continue;
        }
        if (!number || result->value.size != last_size) {
            last_size = result->value.size;
            Py_XDECREF(number);
            number = PyLong_FromSize_t(last_size);
        }
        if (number)
            PyList_SET_ITEM(list, (Py_ssize_t)i, Py_NewRef(number));
        else
            Py_CLEAR(list);
    }
    Py_XDECREF(number);
    return list;
}

static PyObject *sizes(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    if (!succeeded(self))
        return NULL;
    return self->rejection ? check_fit(self, NULL) : found_sizes(self, NULL);
}

static PyObject *versions(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    PyObject *list = succeeded(self) ? PyList_New((Py_ssize_t)self->count) : NULL;
    for (size_t i = 0; list && i < self->count; i++) {
        const struct rkv_result *result = &self->ops[i].result;
        PyObject *version = result->status == RKV_OK ? PyLong_FromUnsignedLongLong(result->version)
                                                     : Py_NewRef(Py_None);
        if (version)
            PyList_SET_ITEM(list, (Py_ssize_t)i, version);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *get_kind(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLong(self->count ? self->ops->kind : 0);
}

static PyObject *get_keys(struct rkv_py_batch *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self->keys);
}

static PyMethodDef methods[] = {
    {"kind", RKV_PY_METHOD(get_kind), METH_NOARGS, "kind($self, /)\n--\n\n"},
    {"keys", RKV_PY_METHOD(get_keys), METH_NOARGS, "keys($self, /)\n--\n\n"},
    {"set_ttls", RKV_PY_METHOD(rkv_py_set_ttls), METH_O, "set_ttls($self, ttls_ms, /)\n--\n\n"},
    {"renewals", RKV_PY_METHOD(rkv_py_renewals), METH_VARARGS,
     "renewals($self, ttl_ms, chain, leading, /)\n--\n\n"},
    {"discard", RKV_PY_METHOD(discard), METH_NOARGS, "discard($self, /)\n--\n\n"},
    {"check", RKV_PY_METHOD(check), METH_NOARGS, "check($self, /)\n--\n\n"},
    {"values", RKV_PY_METHOD(values), METH_NOARGS, "values($self, /)\n--\n\n"},
    {"first", RKV_PY_METHOD(first), METH_NOARGS, "first($self, /)\n--\n\n"},
    {"sizes", RKV_PY_METHOD(sizes), METH_NOARGS, "sizes($self, /)\n--\n\n"},
    {"versions", RKV_PY_METHOD(versions), METH_NOARGS, "versions($self, /)\n--\n\n"},
    {"done", RKV_PY_METHOD(done), METH_NOARGS, "done($self, /)\n--\n\n"},
    {"statuses", RKV_PY_METHOD(statuses), METH_NOARGS, "statuses($self, /)\n--\n\n"},
    {"check_fit", RKV_PY_METHOD(check_fit), METH_NOARGS, "check_fit($self, /)\n--\n\n"},
    {"found", RKV_PY_METHOD(found), METH_NOARGS, "found($self, /)\n--\n\n"},
    {"found_sizes", RKV_PY_METHOD(found_sizes), METH_NOARGS, "found_sizes($self, /)\n--\n\n"},
    {"time_out", RKV_PY_METHOD(time_out), METH_NOARGS, "time_out($self, /)\n--\n\n"},
    {"extents", RKV_PY_METHOD(rkv_py_extents), METH_NOARGS, "extents($self, /)\n--\n\n"},
    {"places", RKV_PY_METHOD(rkv_py_places), METH_NOARGS, "places($self, /)\n--\n\n"},
    {"set_timeout", RKV_PY_METHOD(set_timeout), METH_O,
     "set_timeout($self, timeout_ms, /)\n--\n\n"},
    {0},
};

PyTypeObject rkv_py_batch_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "rdmakv._native.Batch",
    .tp_basicsize = sizeof(struct rkv_py_batch),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = make,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = methods,
};
