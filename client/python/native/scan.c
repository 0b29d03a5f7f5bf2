/* An iterator over keys, or over pairs of key and value. */
#include "client/python/native/binding.h"

PyObject *rkv_py_scan_open(struct rkv_py_connection *connection, PyObject *arguments)
{
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    PyObject *prefix, *start, *stop, *cursor;
    if (!PyArg_ParseTuple(arguments, "IOOOO", &options.flags, &prefix, &start, &stop, &cursor) ||
        !rkv_py_key(prefix, &options.prefix) || !rkv_py_key(start, &options.from) ||
        !rkv_py_key(stop, &options.before) || !rkv_py_key(cursor, &options.cursor))
        return NULL;
    struct rkv_py_scan *self = (struct rkv_py_scan *)PyType_GenericAlloc(&rkv_py_scan_type, 0);
    if (!self)
        return NULL;
    self->connection = (struct rkv_py_connection *)Py_NewRef(connection);
    self->keys_only = options.flags & RKV_SCAN_KEYS_ONLY;
    self->forks = rkv_py_forks;
    struct rkv_client *client = rkv_py_enter(connection);
    if (client) {
        enum rkv_status status = rkv_scan_open(client, &options, &self->scan);
        if (status == RKV_OK) {
            self->next = connection->scans;
            connection->scans = self;
        } else {
            rkv_py_raise(status, rkv_last_error());
        }
        rkv_py_leave(connection);
    }
    if (!self->scan)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void dealloc(struct rkv_py_scan *self)
{
    struct rkv_py_scan **link = &self->connection->scans;
    while (*link && *link != self)
        link = &(*link)->next;
    if (*link) {
        *link = self->next;
        rkv_scan_close(self->scan); /* It frees only its own memory, so it needs no turn. */
    }
    Py_DECREF(self->connection);
    Py_TYPE(self)->tp_free(self);
}

static bool enter(struct rkv_py_scan *self)
{
    if (self->forks == rkv_py_forks)
        return rkv_py_enter(self->connection);
    rkv_py_raise(RKV_FORKED, "this scan belongs to the parent process; start another");
    return false;
}

static PyObject *make_item(const struct rkv_py_scan *self, struct rkv_bytes key,
                           struct rkv_bytes value)
{
    PyObject *name = rkv_py_bytes(key);
    if (!name || self->keys_only)
        return name;
    return Py_BuildValue("NN", name, rkv_py_bytes(value));
}

/* Raises an error that has the key. */
static void raise_for_key(enum rkv_status status, struct rkv_bytes key)
{
    PyObject *name = rkv_py_bytes(key);
    if (!name)
        return;
    rkv_py_raise(status, rkv_last_error());
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (PyObject_SetAttrString(error, "key", name) != 0)
        PyErr_Clear();
    PyErr_Restore(type, error, traceback);
    Py_DECREF(name);
}

static PyObject *next(struct rkv_py_scan *self)
{
    if (!enter(self))
        return NULL;
    struct rkv_bytes key;
    struct rkv_result result;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_scan_next(self->scan, &key, &result);
    PyEval_RestoreThread(thread);
    PyObject *item = NULL;
    if (status == RKV_OK && !PyErr_Occurred())
        item = make_item(self, key, result.value);
    else if (key.size > 0 && !PyErr_Occurred())
        raise_for_key(status, key);
    else if (status != RKV_NOT_FOUND)
        rkv_py_raise(status, rkv_last_error());
    rkv_py_leave(self->connection);
    return item;
}

static PyObject *get_cursor(struct rkv_py_scan *self, void *Py_UNUSED(closure))
{
    if (!enter(self))
        return NULL;
    PyObject *cursor = rkv_py_bytes(rkv_scan_cursor(self->scan));
    rkv_py_leave(self->connection);
    return cursor;
}

static PyGetSetDef properties[] = {
    {"cursor", (getter)get_cursor, NULL,
     "From this, another scan with the same arguments goes on. It may repeat some keys.", NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

PyTypeObject rkv_py_scan_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "rdmakv._native.Scan",
    .tp_basicsize = sizeof(struct rkv_py_scan),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)dealloc,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)next,
    .tp_methods = methods,
    .tp_getset = properties,
};
