/* The memory that a batch's values come from or go to: taking it, and giving it back. */
#include "client/python/native/binding.h"

static bool is_list(PyObject *object)
{
    return PyList_Check(object) || PyTuple_Check(object);
}

static bool make_room(struct rkv_py_batch *self, size_t memories, size_t parts)
{
    _Static_assert(sizeof(struct rkv_bytes) == sizeof(struct rkv_buffer), "they share their room");
    self->memories = PyMem_New(struct rkv_py_memory, memories);
    self->parts.buffers = PyMem_New(struct rkv_buffer, parts);
    if (self->memories && self->parts.buffers)
        return true;
    PyErr_NoMemory();
    return false;
}

static const struct rkv_py_memory *take(struct rkv_py_batch *self, PyObject *object)
{
    struct rkv_py_memory *memory = &self->memories[self->memory_count];
    if (!rkv_py_memory_take(object, self->fills ? RKV_PY_FOR_GET : RKV_PY_FOR_PUT, memory))
        return NULL;
    self->memory_count++;
    return memory;
}

/* An operation's parts have consecutive indices. */
static void add_part(struct rkv_py_batch *self, struct rkv_op *op, size_t index, void *data,
                     Py_ssize_t size)
{
    if (op->kind == RKV_OP_GET) {
        self->parts.buffers[index] = (struct rkv_buffer){data, (size_t)size};
        if (op->buffer_count++ == 0)
            op->buffers = &self->parts.buffers[index];
    } else {
        self->parts.pieces[index] = (struct rkv_bytes){data, (size_t)size};
        if (op->piece_count++ == 0)
            op->pieces = &self->parts.pieces[index];
    }
}

/* ---- One array, with a row for each key */

static bool has_rows(const struct rkv_py_memory *memory, Py_ssize_t keys)
{
    if (memory->rows >= 0) {
        if (memory->rows != keys)
            PyErr_Format(PyExc_ValueError, "there are %zd keys, but the array has %zd rows", keys,
                         memory->rows);
        return memory->rows == keys;
    }
    /* A flat one is cut evenly, and never through an element. */
    Py_ssize_t items = memory->item_bytes ? memory->size / memory->item_bytes : 0;
    if (keys ? items > 0 && items % keys == 0 : items == 0)
        return true;
    PyErr_Format(PyExc_ValueError, "%zd %s do not make %zd equal rows, one for each key", items,
                 memory->item_bytes == 1 ? "bytes" : "elements", keys);
    return false;
}

static bool take_rows(struct rkv_py_batch *self, PyObject *array)
{
    const struct rkv_py_memory *memory = make_room(self, 1, self->count) ? take(self, array) : NULL;
    Py_ssize_t rows = (Py_ssize_t)self->count;
    if (!memory || !has_rows(memory, rows))
        return false;
    self->row_bytes = rows ? memory->size / rows : 0;
    for (Py_ssize_t i = 0; i < rows; i++)
        add_part(self, &self->ops[i], (size_t)i, memory->data + i * self->row_bytes,
                 self->row_bytes);
    return true;
}

/* ---- A list, with a buffer or several for each key */

/* Appends the buffers in lists and tuples of any depth, in order. */
/* NOLINTNEXTLINE(misc-no-recursion): RKV_PY_NESTING_MAX bounds it */
static bool flatten(PyObject *item, PyObject *flat, int depth)
{
    if (!is_list(item))
        return PyList_Append(flat, item) == 0;
    if (depth == RKV_PY_NESTING_MAX) {
        PyErr_Format(PyExc_ValueError, "a value's lists and tuples are nested over %d deep", depth);
        return false;
    }
    /* No Python code runs here, so the list cannot change. */
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(item); i++) {
        if (!flatten(PySequence_Fast_GET_ITEM(item, i), flat, depth + 1))
            return false;
    }
    return true;
}

static PyObject *flat_tuple(PyObject *item)
{
    PyObject *flat = PyList_New(0);
    PyObject *tuple = flat && flatten(item, flat, 0) ? PyList_AsTuple(flat) : NULL;
    Py_XDECREF(flat);
    return tuple;
}

/* For each key a buffer or a tuple of them: a copy that no other thread can change. */
static PyObject *snapshot(PyObject *list, size_t *parts)
{
    PyObject *items = PySequence_List(list);
    for (Py_ssize_t i = 0; items && i < PyList_GET_SIZE(items); i++) {
        PyObject *item = PyList_GET_ITEM(items, i);
        if (is_list(item)) {
            item = flat_tuple(item);
            if (!item || PyList_SetItem(items, i, item) < 0) {
                Py_DECREF(items);
                return NULL;
            }
        }
        *parts += PyTuple_Check(item) ? (size_t)PyTuple_GET_SIZE(item) : 1;
    }
    return items;
}

static bool take_item(struct rkv_py_batch *self, struct rkv_op *op, PyObject *item)
{
    bool several = PyTuple_Check(item);
    Py_ssize_t count = several ? PyTuple_GET_SIZE(item) : 1;
    if (count == 0 && op->kind == RKV_OP_GET) {
        PyErr_SetString(PyExc_ValueError, "a value cannot go into an empty list of buffers");
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        const struct rkv_py_memory *memory = take(self, several ? PyTuple_GET_ITEM(item, i) : item);
        if (!memory)
            return false;
        add_part(self, op, self->memory_count - 1, memory->data, memory->size);
    }
    return true;
}

static bool take_items(struct rkv_py_batch *self, PyObject *list)
{
    size_t parts = 0;
    PyObject *items = snapshot(list, &parts);
    if (!items)
        return false;
    bool taken = (size_t)PyList_GET_SIZE(items) == self->count;
    if (!taken)
        PyErr_Format(PyExc_ValueError, "there are %zu keys but %zd buffers", self->count,
                     PyList_GET_SIZE(items));
    taken = taken && make_room(self, parts, parts);
    for (size_t i = 0; taken && i < self->count; i++)
        taken = take_item(self, &self->ops[i], PyList_GET_ITEM(items, i));
    Py_DECREF(items);
    return taken && (!self->fills || rkv_py_check_apart(self));
}

bool rkv_py_parts_take(struct rkv_py_batch *batch, PyObject *data)
{
    return is_list(data) ? take_items(batch, data) : take_rows(batch, data);
}

void rkv_py_parts_release(struct rkv_py_batch *batch)
{
    while (batch->memory_count > 0)
        rkv_py_memory_release(&batch->memories[--batch->memory_count]);
}

/* ---- The end of a get */

/* Fails these gets, and keeps the exception just raised unless an earlier one will do. */
static void reject(struct rkv_py_batch *self, struct rkv_op *ops, size_t count)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (!self->rejection || rkv_py_is_interrupt(error))
        Py_XSETREF(self->rejection, Py_XNewRef(error));
    Py_XDECREF(traceback);
    Py_XDECREF(error);
    Py_XDECREF(type);
    for (size_t i = 0; i < count; i++)
        ops[i].result.status = RKV_INVALID;
}

/* Adds a start and a size to `spans`, which it frees if it fails. */
static PyObject *add_span(PyObject *spans, size_t start, size_t size)
{
    PyObject *span = spans ? Py_BuildValue("nn", (Py_ssize_t)start, (Py_ssize_t)size) : NULL;
    if (!span || PyList_Append(spans, span) < 0)
        Py_CLEAR(spans);
    Py_XDECREF(span);
    return spans;
}

/* It takes over `spans`, which is NULL after an exception. */
static bool end_loan(PyObject *loan, PyObject *spans)
{
    PyObject *result = spans ? PyObject_CallMethod(loan, "end", "(O)", spans) : NULL;
    Py_XDECREF(result);
    Py_XDECREF(spans);
    return result != NULL;
}

/* A span for each run of hits. */
static PyObject *written_rows(const struct rkv_py_batch *self)
{
    PyObject *spans = PyList_New(0);
    size_t row_bytes = (size_t)self->row_bytes, first = 0;
    for (size_t i = 0; i <= self->count; i++) {
        if (i < self->count && self->ops[i].result.status == RKV_OK)
            continue;
        if (i > first)
            spans = add_span(spans, first * row_bytes, (i - first) * row_bytes);
        first = i + 1;
    }
    return spans;
}

static void deliver_rows(struct rkv_py_batch *self)
{
    for (size_t i = 0; i < self->count; i++) {
        const struct rkv_result *result = &self->ops[i].result;
        if (result->status != RKV_OK || result->value.size == (size_t)self->row_bytes)
            continue;
        PyErr_Format(PyExc_ValueError, "%R has %zu bytes, but a row has %zd",
                     PyTuple_GET_ITEM(self->keys, i), result->value.size, self->row_bytes);
        reject(self, &self->ops[i], 1);
    }
    PyObject *loan = self->memories->loan;
    if (loan && !end_loan(loan, written_rows(self)))
        reject(self, self->ops, self->count);
}

/* Whether the value leaves part of an array or a tensor unfilled, where it would pass for data. A
 * lone row of uint8 is mere room, and whoever asked for a length knows how much came. */
static bool falls_short(const struct rkv_op *op, const struct rkv_py_memory *memories)
{
    size_t size = op->result.value.size, end = 0;
    if ((op->buffer_count == 1 && memories->is_bytes) ||
        ((op->flags & RKV_RANGE) && size == op->length))
        return false;
    for (size_t i = 0; i < op->buffer_count; i++) {
        end += op->buffers[i].size;
        if (end > size && op->buffers[i].size > 0 && rkv_py_memory_is_array(&memories[i]))
            return true;
    }
    return false;
}

size_t rkv_py_room(const struct rkv_op *op)
{
    size_t room = 0;
    for (size_t i = 0; i < op->buffer_count; i++)
        room += op->buffers[i].size;
    return room;
}

static void deliver_item(struct rkv_py_batch *self, size_t index,
                         const struct rkv_py_memory *memories)
{
    struct rkv_op *op = &self->ops[index];
    if (op->result.status == RKV_OK && falls_short(op, memories)) {
        PyErr_Format(PyExc_ValueError,
                     "%R gave %zu bytes, but its arrays or tensors take %zu, and must be filled",
                     PyTuple_GET_ITEM(self->keys, index), op->result.value.size, rkv_py_room(op));
        reject(self, op, 1);
    }
    size_t left = op->result.status == RKV_OK ? op->result.value.size : 0;
    for (size_t i = 0; i < op->buffer_count; i++) {
        size_t size = Py_MIN(left, op->buffers[i].size);
        left -= size;
        if (!memories[i].loan)
            continue;
        PyObject *spans = PyList_New(0);
        if (!end_loan(memories[i].loan, size ? add_span(spans, 0, size) : spans))
            reject(self, op, 1);
    }
}

void rkv_py_parts_deliver(struct rkv_py_batch *batch)
{
    if (!batch->fills || batch->memory_count == 0)
        return;
    if (batch->row_bytes >= 0) {
        deliver_rows(batch);
        return;
    }
    const struct rkv_py_memory *memories = batch->memories;
    for (size_t i = 0; i < batch->count; i++) {
        deliver_item(batch, i, memories);
        memories += batch->ops[i].buffer_count;
    }
}
