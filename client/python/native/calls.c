/* A connection's methods. Each takes its turn, and waits without the GIL. */
#include "client/python/native/binding.h"

#define REAPED_MAX 64

/* A short read of a mapping never waits, so the GIL alone keeps other threads out meanwhile. */
static bool try_read(struct rkv_py_connection *self, struct rkv_op *op)
{
    return self->client && !self->turns.inside && rkv_try_read(self->client, op);
}

static enum rkv_status run_ops(struct rkv_client *client, struct rkv_op *ops, size_t count)
{
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_run(client, ops, count);
    PyEval_RestoreThread(thread);
    return status;
}

static PyObject *get(struct rkv_py_connection *self, PyObject *key)
{
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_GET};
    if (!rkv_py_key(key, &op.key))
        return NULL;
    if (try_read(self, &op)) {
        if (op.result.status != RKV_OK)
            Py_RETURN_NONE;
        return PyBytes_FromStringAndSize(op.result.value.data, (Py_ssize_t)op.result.value.size);
    }
    struct rkv_client *client = rkv_py_enter(self);
    if (!client)
        return NULL;
    enum rkv_status status = run_ops(client, &op, 1);
    PyObject *value = status == RKV_OK && op.result.status == RKV_OK && !PyErr_Occurred()
                          ? rkv_py_bytes(op.result.value)
                          : rkv_py_none_or_raise(status);
    rkv_py_leave(self);
    return value;
}

/* ---- Batches */

/* Takes the turn for a batch, or else ends it and raises. */
static struct rkv_client *enter_for(struct rkv_py_connection *self, struct rkv_py_batch *batch)
{
    struct rkv_client *client = rkv_py_enter(self);
    if (!client)
        rkv_py_batch_abandon(batch, false, "the batch did not start");
    else if (batch->timeout_ms)
        rkv_set_timeout(client, batch->timeout_ms);
    return client;
}

static PyObject *run(struct rkv_py_connection *self, PyObject *object)
{
    struct rkv_py_batch *batch = rkv_py_batch_start(object);
    if (!batch)
        return NULL;
    if (batch->count == 1 && try_read(self, batch->ops)) {
        rkv_py_batch_end(batch, RKV_OK, NULL);
        return Py_NewRef(object);
    }
    struct rkv_client *client = enter_for(self, batch);
    if (!client)
        return NULL;
    enum rkv_status status = run_ops(client, batch->ops, batch->count);
    rkv_py_batch_end(batch, status, rkv_last_error());
    rkv_py_leave(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(object);
}

static PyObject *submit(struct rkv_py_connection *self, PyObject *object)
{
    struct rkv_py_batch *batch = rkv_py_batch_start(object);
    if (!batch)
        return NULL;
    struct rkv_client *client = enter_for(self, batch);
    if (!client)
        return NULL;
    enum rkv_status status = RKV_NO_RESOURCES;
    if (PySet_Add(self->flying, object) == 0) {
        PyThreadState *thread = PyEval_SaveThread();
        status = rkv_submit(client, batch->ops, batch->count, batch);
        PyEval_RestoreThread(thread);
        if (status != RKV_OK)
            (void)PySet_Discard(self->flying, object);
    }
    rkv_py_leave(self);
    PyObject *result = rkv_py_none_or_raise(status);
    if (status != RKV_OK)
        rkv_py_batch_abandon(batch, false, "the batch did not start");
    return result;
}

/* One at a time, since the library keeps the message of its last failure only. */
static bool reap_one(struct rkv_py_connection *self, PyObject *ended)
{
    struct rkv_completion completion;
    size_t count;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_reap(self->client, 0, &completion, 1, &count);
    PyEval_RestoreThread(thread);
    if (status != RKV_OK)
        rkv_py_raise(status, rkv_last_error());
    if (count == 0)
        return false;
    rkv_py_batch_end(completion.tag, completion.status, rkv_last_error());
    (void)PyList_Append(ended, completion.tag);
    (void)PySet_Discard(self->flying, completion.tag);
    return !PyErr_Occurred() && PySet_GET_SIZE(self->flying) > 0;
}

static PyObject *reap(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    if (!rkv_py_enter(self))
        return NULL;
    PyObject *ended = PyList_New(0);
    while (ended && PyList_GET_SIZE(ended) < REAPED_MAX && reap_one(self, ended))
        continue;
    rkv_py_leave(self);
    if (PyErr_Occurred())
        Py_CLEAR(ended);
    return ended;
}

static PyObject *cancel(struct rkv_py_connection *self, PyObject *batch)
{
    struct rkv_client *client = rkv_py_enter(self);
    if (!client)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_cancel(client, batch);
    PyEval_RestoreThread(thread);
    rkv_py_leave(self);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(status == RKV_OK);
}

static PyObject *descriptor(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    struct rkv_client *client = rkv_py_enter(self);
    if (!client)
        return NULL;
    int fd = rkv_descriptor(client);
    rkv_py_leave(self);
    return fd < 0 ? rkv_py_raise(RKV_NO_RESOURCES, rkv_last_error()) : PyLong_FromLong(fd);
}

/* ---- Registered memory */

struct region {
    struct rkv_py_memory memory;
    PyObject *object;
};

static void release_region(PyObject *capsule)
{
    struct region *region = PyCapsule_GetPointer(capsule, NULL);
    rkv_py_memory_release(&region->memory);
    Py_DECREF(region->object);
    PyMem_Free(region);
}

/* A capsule that keeps the object's memory from being freed or resized. */
static PyObject *hold_region(PyObject *object)
{
    struct region *region = PyMem_Malloc(sizeof *region);
    if (!region)
        return PyErr_NoMemory();
    if (rkv_py_memory_take(object, RKV_PY_FOR_REGISTER, &region->memory)) {
        PyObject *capsule = PyCapsule_New(region, NULL, release_region);
        if (capsule) {
            region->object = Py_NewRef(object);
            return capsule;
        }
        rkv_py_memory_release(&region->memory);
    }
    PyMem_Free(region);
    return NULL;
}

/* A tensor may have moved since it was registered, so its address would not find it. */
static PyObject *find_region(const struct rkv_py_connection *self, PyObject *object)
{
    PyObject *capsule;
    for (Py_ssize_t at = 0; self->regions && PyDict_Next(self->regions, &at, NULL, &capsule);) {
        const struct region *region = PyCapsule_GetPointer(capsule, NULL);
        if (region->object == object)
            return Py_NewRef(capsule);
    }
    return NULL;
}

/* A tensor whose memory cannot be held always goes through a copy, and has nothing to register. */
static bool is_staged(const struct rkv_py_memory *memory)
{
    return memory->loan && memory->size == 0;
}

static enum rkv_status add_region(struct rkv_py_connection *self, PyObject *address,
                                  PyObject *capsule, const struct rkv_py_memory *memory)
{
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_register(self->client, memory->data, (size_t)memory->size);
    PyEval_RestoreThread(thread);
    if (status == RKV_OK && PyDict_SetItem(self->regions, address, capsule) < 0)
        return rkv_unregister(self->client, memory->data);
    return status;
}

static enum rkv_status remove_region(struct rkv_py_connection *self, PyObject *address,
                                     const struct rkv_py_memory *memory)
{
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_unregister(self->client, memory->data);
    PyEval_RestoreThread(thread);
    if (status == RKV_OK)
        (void)PyDict_DelItem(self->regions, address);
    return status;
}

static PyObject *change_regions(struct rkv_py_connection *self, PyObject *object, bool adding)
{
    PyObject *capsule = adding ? NULL : find_region(self, object);
    if (!capsule && !(capsule = hold_region(object)))
        return NULL;
    const struct region *region = PyCapsule_GetPointer(capsule, NULL);
    const struct rkv_py_memory *memory = &region->memory;
    PyObject *address = PyLong_FromVoidPtr(memory->data);
    PyObject *result = NULL;
    if (address && rkv_py_enter(self)) {
        enum rkv_status status = RKV_OK;
        if (!is_staged(memory))
            status = adding ? add_region(self, address, capsule, memory)
                            : remove_region(self, address, memory);
        result = rkv_py_none_or_raise(status);
        rkv_py_leave(self);
    }
    Py_XDECREF(address);
    Py_DECREF(capsule);
    return result;
}

static PyObject *register_memory(struct rkv_py_connection *self, PyObject *object)
{
    return change_regions(self, object, true);
}

static PyObject *unregister_memory(struct rkv_py_connection *self, PyObject *object)
{
    return change_regions(self, object, false);
}

/* ---- The server as a whole */

static PyObject *command(struct rkv_py_connection *self,
                         enum rkv_status (*call)(struct rkv_client *))
{
    struct rkv_client *client = rkv_py_enter(self);
    if (!client)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = call(client);
    PyEval_RestoreThread(thread);
    rkv_py_leave(self);
    return rkv_py_none_or_raise(status);
}

static PyObject *leave_with_text(struct rkv_py_connection *self, enum rkv_status status,
                                 const char *text)
{
    PyObject *answer = status == RKV_OK && !PyErr_Occurred()
                           ? rkv_py_text(text)
                           : rkv_py_raise(status, rkv_last_error());
    rkv_py_leave(self);
    return answer;
}

static PyObject *question(struct rkv_py_connection *self,
                          enum rkv_status (*call)(struct rkv_client *, const char **))
{
    struct rkv_client *client = rkv_py_enter(self);
    if (!client)
        return NULL;
    const char *text = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = call(client, &text);
    PyEval_RestoreThread(thread);
    return leave_with_text(self, status, text);
}

static PyObject *ping(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    return command(self, rkv_ping);
}

static PyObject *delete_all(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    return command(self, rkv_delete_all);
}

static PyObject *backup(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    return question(self, rkv_backup);
}

static PyObject *server_stats(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    return question(self, rkv_server_stats);
}

static PyObject *current_url(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    return question(self, rkv_current_url);
}

static PyObject *cluster(struct rkv_py_connection *self, PyObject *argument)
{
    const char *words, *json = NULL;
    struct rkv_client *client = PyArg_Parse(argument, "s", &words) ? rkv_py_enter(self) : NULL;
    if (!client)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    enum rkv_status status = rkv_cluster(client, words, &json);
    PyEval_RestoreThread(thread);
    return leave_with_text(self, status, json);
}

static PyObject *client_stats(struct rkv_py_connection *self, PyObject *Py_UNUSED(unused))
{
    struct rkv_client *client = rkv_py_enter(self);
    if (!client)
        return NULL;
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    enum rkv_status status = rkv_get_client_stats(client, &stats);
#define COUNT(name) #name, (unsigned long long)stats.name
    PyObject *counts =
        status != RKV_OK ? rkv_py_raise(status, rkv_last_error())
                         : Py_BuildValue("{ss sN sK sK sK sK sK sK sK sK sK sK sK sK}", "transport",
                                         stats.transport, "reason", rkv_py_text(stats.reason),
                                         COUNT(reads), COUNT(one_sided), COUNT(warm),
                                         COUNT(retries), COUNT(requests), COUNT(round_trips),
                                         COUNT(rdma_reads), COUNT(doorbells), COUNT(direct_bytes),
                                         COUNT(reconnects), COUNT(direct_sent_bytes), COUNT(rails));
    rkv_py_leave(self);
    return counts;
}

PyMethodDef rkv_py_connection_methods[] = {
    {"get", RKV_PY_METHOD(get), METH_O, "get($self, key, /)\n--\n\nThe value, or None."},
    {"register", RKV_PY_METHOD(register_memory), METH_O,
     "register($self, memory, /)\n--\n\n"
     "Lets the adapter move long values straight to and from this memory, which the client holds "
     "until "
     "unregister() or close()."},
    {"unregister", RKV_PY_METHOD(unregister_memory), METH_O,
     "unregister($self, memory, /)\n--\n\nUndoes register()."},
    {"ping", RKV_PY_METHOD(ping), METH_NOARGS,
     "ping($self, /)\n--\n\nRaises unless the server answers."},
    {"delete_all", RKV_PY_METHOD(delete_all), METH_NOARGS,
     "delete_all($self, /)\n--\n\nDeletes every key."},
    {"backup", RKV_PY_METHOD(backup), METH_NOARGS,
     "backup($self, /)\n--\n\nStarts a backup, and gives its folder on the server's machine.\n\n"
     "It does not wait: the copy is complete once server_stats() has backup_state \"done\"."},
    {"client_stats", RKV_PY_METHOD(client_stats), METH_NOARGS,
     "client_stats($self, /)\n--\n\nThe transport in use and why, and this client's counts."},
    {"current_url", RKV_PY_METHOD(current_url), METH_NOARGS,
     "current_url($self, /)\n--\n\n"
     "An address for a further client. In an etcd cluster, it lists members of the present map."},
    {"close", RKV_PY_METHOD(rkv_py_close), METH_NOARGS,
     "close($self, /)\n--\n\nWaits for other threads' calls, and disconnects."},
    {"_run", RKV_PY_METHOD(run), METH_O, "_run($self, batch, /)\n--\n\n"},
    {"_submit", RKV_PY_METHOD(submit), METH_O, "_submit($self, batch, /)\n--\n\n"},
    {"_reap", RKV_PY_METHOD(reap), METH_NOARGS, "_reap($self, /)\n--\n\n"},
    {"_cancel", RKV_PY_METHOD(cancel), METH_O, "_cancel($self, batch, /)\n--\n\n"},
    {"_descriptor", RKV_PY_METHOD(descriptor), METH_NOARGS, "_descriptor($self, /)\n--\n\n"},
    {"_server_stats", RKV_PY_METHOD(server_stats), METH_NOARGS, "_server_stats($self, /)\n--\n\n"},
    {"_list_namespaces", RKV_PY_METHOD(rkv_py_list_namespaces), METH_NOARGS,
     "_list_namespaces($self, /)\n--\n\n"},
    {"_change_namespace", RKV_PY_METHOD(rkv_py_change_namespace), METH_VARARGS,
     "_change_namespace($self, action, name, other, memory_bytes, /)\n--\n\n"},
    {"_cluster", RKV_PY_METHOD(cluster), METH_O, "_cluster($self, command, /)\n--\n\n"},
    {"_delete_prefix", RKV_PY_METHOD(rkv_py_delete_prefix), METH_VARARGS,
     "_delete_prefix($self, prefix, state, /)\n--\n\n"},
    {"_get_fields", RKV_PY_METHOD(rkv_py_get_fields), METH_VARARGS,
     "_get_fields($self, key, names, /)\n--\n\n"},
    {"_scan", RKV_PY_METHOD(rkv_py_scan_open), METH_VARARGS,
     "_scan($self, flags, prefix, start, stop, cursor, /)\n--\n\n"},
    {0},
};
