/* The library's watcher. It never waits: rdmakv._watch does that, on its descriptor. */
#include "client/python/native/binding.h"

struct watch {
    PyObject ob_base;
    struct rkv_watcher *watcher; /* NULL once closed */
    unsigned forks;
    struct rkv_py_turns turns;
};

/* Takes the turn. */
static bool enter(struct watch *self)
{
    if (self->forks != rkv_py_forks) {
        rkv_py_raise(RKV_FORKED, "this watcher belongs to the parent process; start another");
        return false;
    }
    return rkv_py_take_turn(&self->turns, 0);
}

static void close_watcher(struct watch *self)
{
    struct rkv_watcher *watcher = self->watcher;
    self->watcher = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    rkv_watcher_close(watcher);
    PyEval_RestoreThread(thread);
}

static PyObject *make(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    struct rkv_py_connection *connection;
    const char *url;
    PyObject *prefix;
    struct rkv_watcher_options options = RKV_WATCHER_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "O!sO", &rkv_py_connection_type, &connection, &url, &prefix) ||
        !rkv_py_key(prefix, &options.prefix))
        return NULL;
    struct watch *self = (struct watch *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->forks = rkv_py_forks;
    struct rkv_options settings = connection->options;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_watcher_open(url, &settings, &options, &self->watcher);
    PyEval_RestoreThread(thread);
    if (status == RKV_OK && rkv_watcher_descriptor(self->watcher) < 0)
        status = RKV_NO_RESOURCES;
    if (status != RKV_OK)
        rkv_py_raise(status, rkv_last_error());
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void dealloc(struct watch *self)
{
    /* If a thread of the parent was in the library, what it left is not even fit to close. */
    if (!self->turns.inside)
        close_watcher(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *take(struct watch *self, PyObject *Py_UNUSED(unused))
{
    if (!enter(self))
        return NULL;
    struct rkv_event event;
    /* With the GIL, which a busy program would take milliseconds to give back for each event. */
    enum rkv_status status =
        self->watcher ? rkv_watcher_next(self->watcher, 0, &event) : RKV_NOT_FOUND;
    PyObject *result = NULL;
    if (status == RKV_OK && !PyErr_Occurred())
        result = Py_BuildValue("iy#KKK", (int)event.kind, event.key.size ? event.key.data : "",
                               (Py_ssize_t)event.key.size, (unsigned long long)event.value_size,
                               (unsigned long long)event.version, (unsigned long long)event.ttl_ms);
    else if (status == RKV_NOT_FOUND && !PyErr_Occurred())
        result = Py_NewRef(Py_None);
    else
        rkv_py_raise(status, rkv_last_error());
    rkv_py_end_turn(&self->turns);
    return result;
}

static PyObject *descriptor(struct watch *self, PyObject *Py_UNUSED(unused))
{
    if (!enter(self))
        return NULL;
    int fd = self->watcher ? rkv_watcher_descriptor(self->watcher) : -1;
    rkv_py_end_turn(&self->turns);
    return PyLong_FromLong(fd);
}

static PyObject *close_watch(struct watch *self, PyObject *Py_UNUSED(unused))
{
    if (self->forks != rkv_py_forks) {
        if (!self->turns.inside)
            close_watcher(self);
        Py_RETURN_NONE;
    }
    if (!enter(self))
        return NULL;
    close_watcher(self);
    rkv_py_end_turn(&self->turns);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"take", RKV_PY_METHOD(take), METH_NOARGS, "take($self, /)\n--\n\n"},
    {"descriptor", RKV_PY_METHOD(descriptor), METH_NOARGS, "descriptor($self, /)\n--\n\n"},
    {"close", RKV_PY_METHOD(close_watch), METH_NOARGS, "close($self, /)\n--\n\n"},
    {0},
};

PyTypeObject rkv_py_watch_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "rdmakv._native.Watch",
    .tp_basicsize = sizeof(struct watch),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = make,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = methods,
};
