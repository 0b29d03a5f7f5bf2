/* A connection's life: opening, closing, and starting afresh in a forked child. */
#include "client/python/native/binding.h"

unsigned rkv_py_forks;

/* ---- What the library calls back, without the GIL */

static int check_signals(void *Py_UNUSED(context))
{
    PyGILState_STATE state = PyGILState_Ensure();
    int raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return raised;
}

/* An exception here, such as KeyboardInterrupt, ends the call just as a signal handler's does. */
static void log_warning(void *Py_UNUSED(context), const char *message)
{
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *logging = PyErr_Occurred() ? NULL : PyImport_ImportModule("logging");
    PyObject *logger = logging ? PyObject_CallMethod(logging, "getLogger", "s", "rdmakv") : NULL;
    if (logger)
        Py_XDECREF(PyObject_CallMethod(logger, "warning", "sN", "%s", rkv_py_text(message)));
    Py_XDECREF(logger);
    Py_XDECREF(logging);
    PyGILState_Release(state);
}

/* ---- The library's client. Both need the turn. */

static bool open_client(struct rkv_py_connection *self)
{
    struct rkv_client *client = NULL;
    struct rkv_options options = self->options;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_connect(PyBytes_AS_STRING(self->url), &options, &client);
    PyEval_RestoreThread(thread);
    self->client = client;
    if (status != RKV_OK)
        rkv_py_raise(status, rkv_last_error());
    return !PyErr_Occurred();
}

static void close_scans(struct rkv_py_connection *connection)
{
    for (; connection->scans; connection->scans = connection->scans->next) {
        rkv_scan_close(connection->scans->scan);
        connection->scans->scan = NULL;
    }
}

static void close_client(struct rkv_py_connection *self)
{
    struct rkv_client *client = self->client;
    if (!client)
        return;
    close_scans(self);
    self->client = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    rkv_close(client);
    PyEval_RestoreThread(thread);
    /* Only now is the adapter done with their memory. */
    while (PySet_GET_SIZE(self->flying) > 0) {
        PyObject *batch = PySet_Pop(self->flying);
        rkv_py_batch_abandon((struct rkv_py_batch *)batch, true, "the client was closed");
        Py_DECREF(batch);
    }
    PyDict_Clear(self->regions);
}

static bool take_turn(struct rkv_py_connection *self, uint32_t timeout_ms)
{
    bool forked = self->forks != rkv_py_forks;
    if (forked) {
        /* If a thread of the parent was in the library, what it left is not even fit to close. */
        if (self->turns.inside) {
            self->client = NULL;
            self->scans = NULL;
        }
        self->turns = (struct rkv_py_turns){0};
        self->forks = rkv_py_forks;
    }
    if (!rkv_py_take_turn(&self->turns, timeout_ms))
        return false;
    if (forked)
        close_client(self);
    return true;
}

struct rkv_client *rkv_py_enter(struct rkv_py_connection *connection)
{
    if (!take_turn(connection, connection->options.timeout_ms))
        return NULL;
    if (!connection->open) {
        rkv_py_raise(RKV_INVALID, "the client is closed");
    } else if (connection->client || open_client(connection)) {
        rkv_set_timeout(connection->client, connection->options.timeout_ms);
        return connection->client;
    }
    rkv_py_leave(connection);
    return NULL;
}

PyObject *rkv_py_close(struct rkv_py_connection *connection, PyObject *Py_UNUSED(unused))
{
    if (!take_turn(connection, 0))
        return NULL;
    connection->open = false;
    close_client(connection);
    rkv_py_leave(connection);
    Py_RETURN_NONE;
}

/* ---- The type */

static int init(struct rkv_py_connection *self, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    const char *url;
    PyObject *given[sizeof self->texts / sizeof(PyObject *)];
    struct rkv_options options = RKV_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "sIIOOOOO", &url, &options.flags, &options.timeout_ms,
                          &given[0], &given[1], &given[2], &given[3], &given[4]))
        return -1;
    if (self->url) {
        PyErr_SetString(PyExc_RuntimeError, "a client is opened once; make another");
        return -1;
    }
    if (!(self->url = PyBytes_FromString(url)) || !(self->flying = PySet_New(NULL)) ||
        !(self->regions = PyDict_New()))
        return -1;
    const char **texts[] = {&options.secret_file, &options.tls_ca_file, &options.tls_cert_file,
                            &options.tls_key_file, &options.tls_server_name};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(texts); i++) {
        if (given[i] == Py_None)
            continue;
        if (!PyUnicode_FSConverter(given[i], &self->texts[i]))
            return -1;
        *texts[i] = PyBytes_AS_STRING(self->texts[i]);
    }
    options.warn = log_warning;
    options.interrupted = check_signals;
    self->options = options;
    self->open = true;
    if (!rkv_py_enter(self))
        return -1;
    rkv_py_leave(self);
    return 0;
}

static void dealloc(struct rkv_py_connection *self)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (take_turn(self, 0))
        close_client(self);
    PyErr_Restore(type, error, traceback);
    Py_XDECREF(self->regions);
    Py_XDECREF(self->flying);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(self->texts); i++)
        Py_XDECREF(self->texts[i]);
    Py_XDECREF(self->url);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *get_closed(struct rkv_py_connection *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(!self->open);
}

static PyObject *get_timeout_ms(struct rkv_py_connection *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLong(self->options.timeout_ms);
}

static int set_timeout_ms(struct rkv_py_connection *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (value)
        return PyArg_Parse(value, "I", &self->options.timeout_ms) ? 0 : -1;
    PyErr_SetString(PyExc_AttributeError, "every call has a timeout");
    return -1;
}

static PyGetSetDef properties[] = {
    {"closed", (getter)get_closed, NULL, NULL, NULL},
    {"_timeout_ms", (getter)get_timeout_ms, (setter)set_timeout_ms, NULL, NULL},
    {0},
};

/* module.c adds the methods of calls.c. */
PyTypeObject rkv_py_connection_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "rdmakv._native.Connection",
    .tp_basicsize = sizeof(struct rkv_py_connection),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)init,
    .tp_dealloc = (destructor)dealloc,
    .tp_getset = properties,
};
