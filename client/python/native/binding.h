/* rdmakv._native: what the Python package needs from C. It uses only the library's public header.
 * The GIL guards every field here, and each function needs it. */
#ifndef RKV_PYTHON_BINDING_H
#define RKV_PYTHON_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "rdmakv.h"

/* Casts any kind of method to the type that a method table holds. */
#define RKV_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Of the lists and tuples in one value. */
#define RKV_PY_NESTING_MAX 32

struct rkv_py_waiter;
struct rkv_py_scan;

/* The library takes one thread at a time, so threads queue for their turn. */
struct rkv_py_turns {
    bool taken;  /* by a thread that may not have woken yet */
    bool inside; /* it has, and may be in the library without the GIL */
    unsigned long owner;
    struct rkv_py_waiter *waiters; /* oldest first */
};

struct rkv_py_connection {
    PyObject ob_base;
    struct rkv_client *client; /* NULL while closed, or until a forked child's first call */
    bool open;
    unsigned forks; /* rkv_py_forks when `client` and `turns` were made */
    struct rkv_py_turns turns;
    struct rkv_options options;
    PyObject *url;      /* bytes */
    PyObject *texts[5]; /* likewise, or NULL: those that `options` point into */
    PyObject *flying;   /* the set of submitted batches that are not yet reaped */
    PyObject *regions;  /* registered memory: a capsule for each, by its address */
    struct rkv_py_scan *scans;
};

enum rkv_py_purpose {
    RKV_PY_FOR_PUT,
    RKV_PY_FOR_GET,
    RKV_PY_FOR_REGISTER
};

/* A Python object's bytes, which stay at `data` until they are released. */
struct rkv_py_memory {
    Py_buffer view; /* of a contiguous buffer; otherwise its `obj` is NULL */
    PyObject *loan; /* otherwise an rdmakv._loans.Loan */
    char *data;
    uintptr_t place; /* of the object's own bytes, which a loan may have copied; 0 with gaps */
    Py_ssize_t size, item_bytes;
    Py_ssize_t rows; /* the first of several dimensions, or else -1 */
    bool is_bytes;   /* one dimension of uint8 */
};

struct rkv_py_scan {
    PyObject ob_base;
    struct rkv_py_connection *connection;
    struct rkv_py_scan *next; /* of that connection */
    struct rkv_scan *scan;    /* NULL once its client has closed */
    unsigned forks;
    bool keys_only;
};

struct rkv_py_batch {
    PyObject ob_base;
    struct rkv_op *ops;
    size_t count;
    bool started;
    unsigned timeout_ms; /* in place of the client's, unless it is 0 */
    enum rkv_status status;
    PyObject *message;   /* of a failure */
    PyObject *values;    /* a list, once gets with no buffers have ended */
    PyObject *keys;      /* a tuple that keeps the keys' bytes alive */
    bool fills;          /* it gets values into the caller's memory */
    PyObject *rejection; /* the exception for the first hit that its memory could not take */
    struct rkv_py_memory *memories;
    size_t memory_count;
    union {
        struct rkv_bytes *pieces;
        struct rkv_buffer *buffers;
    } parts;
    Py_ssize_t row_bytes; /* if one buffer was cut into rows, or else -1 */
};

extern PyTypeObject rkv_py_connection_type, rkv_py_batch_type, rkv_py_scan_type, rkv_py_watch_type;

/* ---- errors.c */

/* None for RKV_OK, or else the library's last error raised. */
PyObject *rkv_py_none_or_raise(enum rkv_status status);

PyObject *rkv_py_text(const char *text);

/* Such as KeyboardInterrupt, which no result may hide. Accepts NULL. */
static inline bool rkv_py_is_interrupt(PyObject *error)
{
    return error && !PyErr_GivenExceptionMatches(error, PyExc_Exception);
}

/* ---- buffers.c. Those that give a bool have raised if it is false. */

/* The bytes last as long as the object. */
bool rkv_py_key(PyObject *object, struct rkv_bytes *key);

/* Copies what the library has lent. A long copy lets go of the GIL, and so needs the turn. */
PyObject *rkv_py_bytes(struct rkv_bytes bytes);

/* ---- memory.c */

/* Takes a buffer, an array or a CPU tensor, or raises. `memory` must not move until released. */
bool rkv_py_memory_take(PyObject *object, enum rkv_py_purpose purpose,
                        struct rkv_py_memory *memory);
void rkv_py_memory_release(struct rkv_py_memory *memory);

/* Whether it is an array or a tensor. */
bool rkv_py_memory_is_array(const struct rkv_py_memory *memory);

/* ---- dlpack.c: functions of the module, which _native.pyi describes */

PyObject *rkv_py_read_dlpack(PyObject *module, PyObject *capsule);
PyObject *rkv_py_copy_strided(PyObject *module, PyObject *arguments);

/* ---- overlap.c */

/* Raises if two of a get's buffers share a byte. */
bool rkv_py_check_apart(struct rkv_py_batch *batch);

/* The same check in steps, for the buffers of several batches. _native.pyi describes them. */
PyObject *rkv_py_extents(struct rkv_py_batch *batch, PyObject *unused);
PyObject *rkv_py_places(struct rkv_py_batch *batch, PyObject *unused);
PyObject *rkv_py_extents_are_apart(PyObject *module, PyObject *extents);

/* ---- hashes.c: functions of the module and a method, which _native.pyi describes */

PyObject *rkv_py_pack_hash(PyObject *module, PyObject *arguments);
PyObject *rkv_py_unpack_hash(PyObject *module, PyObject *object);
PyObject *rkv_py_find_fields(PyObject *module, PyObject *arguments);
PyObject *rkv_py_get_fields(struct rkv_py_connection *connection, PyObject *arguments);

/* ---- hold.c */

bool rkv_py_add_hold_type(PyObject *module);

/* ---- parts.c */

/* Points the batch's operations at one array's rows, or at a list's items; or raises. */
bool rkv_py_parts_take(struct rkv_py_batch *batch, PyObject *data);

/* Once the library is done, ends the loans, and rejects each hit that does not fit its memory. It
 * may run Python code, and never raises. */
void rkv_py_parts_deliver(struct rkv_py_batch *batch);
void rkv_py_parts_release(struct rkv_py_batch *batch);

/* The bytes that a get's buffers take. */
size_t rkv_py_room(const struct rkv_op *op);

/* ---- turns.c */

/* With a `timeout_ms` of 0 it waits for as long as the calls before it take. */
bool rkv_py_take_turn(struct rkv_py_turns *turns, uint32_t timeout_ms);
void rkv_py_end_turn(struct rkv_py_turns *turns);

/* ---- connection.c */

/* How many forks lie between the import and this process. */
extern unsigned rkv_py_forks;

/* Raises the class for `status`, unless a signal's handler has raised already. Returns NULL. */
PyObject *rkv_py_raise(enum rkv_status status, const char *message);

/* Takes the turn and gives a client of this process, or raises and gives NULL. */
struct rkv_client *rkv_py_enter(struct rkv_py_connection *connection);

static inline void rkv_py_leave(struct rkv_py_connection *connection)
{
    rkv_py_end_turn(&connection->turns);
}

/* ---- calls.c */

extern PyMethodDef rkv_py_connection_methods[];

PyObject *rkv_py_close(struct rkv_py_connection *connection, PyObject *unused);

/* ---- batch.c */

/* The argument as a batch that has not run, now marked as started; or raises and gives NULL. */
struct rkv_py_batch *rkv_py_batch_start(PyObject *object);

/* Copies the values out of the library and lets go of the buffers. It never raises: a lack of
 * memory becomes the batch's status. */
void rkv_py_batch_end(struct rkv_py_batch *batch, enum rkv_status status, const char *message);

/* Ends one that the library has refused or dropped, whose results therefore mean nothing. */
void rkv_py_batch_abandon(struct rkv_py_batch *batch, bool submitted, const char *message);

/* ---- ttls.c: methods of a batch, which _native.pyi describes */

PyObject *rkv_py_set_ttls(struct rkv_py_batch *batch, PyObject *ttls_ms);
PyObject *rkv_py_renewals(struct rkv_py_batch *batch, PyObject *arguments);

/* ---- prefix.c */

PyObject *rkv_py_delete_prefix(struct rkv_py_connection *connection, PyObject *arguments);

/* ---- namespaces.c */

PyObject *rkv_py_list_namespaces(struct rkv_py_connection *connection, PyObject *unused);
PyObject *rkv_py_change_namespace(struct rkv_py_connection *connection, PyObject *arguments);

/* ---- scan.c */

PyObject *rkv_py_scan_open(struct rkv_py_connection *connection, PyObject *arguments);

#endif
