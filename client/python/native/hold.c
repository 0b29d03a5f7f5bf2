/* Ownership of a PyTorch storage's memory, for as long as the library may touch it.
 *
 * A hold swaps the storage's pointer with that of an alias, which has the same address, owns
 * nothing and cannot be resized. The storage then refuses resize_(), and share_memory_() moves it
 * without freeing the old memory. The last reference swaps them back, and then calls `after`.
 *
 * It is in C so that neither another thread nor Ctrl-C can come between a check and its swap. */
#include "client/python/native/binding.h"

struct hold {
    PyObject ob_base;
    PyObject *storage, *alias, *after;
    PyObject *key; /* in `holds`; NULL until the swap */
};

/* The address of each hold, by its storage's. Calls that overlap in time share one. */
static PyObject *holds;

static PyObject *data_ptr_name, *nbytes_name, *swap_name;

/* 1 if a method gives the same for both, 0 if not, and -1 if it has raised. */
static int agree(PyObject *one, PyObject *other, PyObject *method)
{
    PyObject *first = PyObject_CallMethodNoArgs(one, method);
    PyObject *second = first ? PyObject_CallMethodNoArgs(other, method) : NULL;
    int same = second ? PyObject_RichCompareBool(first, second, Py_EQ) : -1;
    Py_XDECREF(second);
    Py_XDECREF(first);
    return same;
}

static int same_memory(PyObject *storage, PyObject *alias)
{
    int same = agree(storage, alias, data_ptr_name);
    return same > 0 ? agree(storage, alias, nbytes_name) : same;
}

static bool swap(const struct hold *self)
{
    PyObject *result = PyObject_CallMethodOneArg(self->storage, swap_name, self->alias);
    Py_XDECREF(result);
    return result != NULL;
}

/* The hold that is listed under `key`, or NULL. */
static struct hold *find(PyObject *key)
{
    PyObject *address = PyDict_GetItem(holds, key);
    return address ? PyLong_AsVoidPtr(address) : NULL;
}

static PyObject *begin(PyTypeObject *type, PyObject *storage, PyObject *alias, PyObject *after,
                       PyObject *key)
{
    struct hold *self = (struct hold *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->storage = Py_NewRef(storage);
    self->alias = Py_NewRef(alias);
    self->after = Py_NewRef(after);
    PyObject *address = PyLong_FromVoidPtr(self);
    if (address && swap(self))
        self->key = Py_NewRef(key);
    if (!self->key || PyDict_SetItem(holds, key, address) < 0)
        Py_CLEAR(self);
    Py_XDECREF(address);
    return (PyObject *)self;
}

static PyObject *make(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    PyObject *storage, *alias, *after;
    if (!PyArg_ParseTuple(arguments, "OOO", &storage, &alias, &after))
        return NULL;
    int same = same_memory(storage, alias);
    if (same == 0)
        PyErr_SetString(PyExc_ValueError, "another thread has resized or moved the tensor");
    PyObject *key = same > 0 ? PyLong_FromVoidPtr(storage) : NULL;
    if (!key)
        return NULL;
    /* An earlier hold is of no use if the storage has since moved. */
    struct hold *earlier = find(key);
    same = earlier ? same_memory(storage, earlier->alias) : 0;
    PyObject *hold = NULL;
    if (same >= 0)
        hold = same ? Py_NewRef(earlier) : begin(type, storage, alias, after, key);
    Py_DECREF(key);
    return hold;
}

static void give_back(struct hold *self)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (find(self->key) == self && PyDict_DelItem(holds, self->key) < 0)
        PyErr_WriteUnraisable(NULL);
    int same = same_memory(self->storage, self->alias);
    if (same < 0 || (same && !swap(self))) {
        PyErr_WriteUnraisable(NULL);
        Py_INCREF(self->alias); /* The storage may still point to its memory. */
    } else if (same) {
        PyObject *result = PyObject_CallNoArgs(self->after);
        if (!result)
            PyErr_WriteUnraisable(NULL);
        Py_XDECREF(result);
    }
    PyErr_Restore(type, error, traceback);
}

static void dealloc(struct hold *self)
{
    if (self->key)
        give_back(self);
    Py_XDECREF(self->key);
    Py_DECREF(self->after);
    Py_DECREF(self->alias);
    Py_DECREF(self->storage);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject hold_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "rdmakv._native.Hold",
    .tp_basicsize = sizeof(struct hold),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = make,
    .tp_dealloc = (destructor)dealloc,
};

bool rkv_py_add_hold_type(PyObject *module)
{
    return (holds = PyDict_New()) && (data_ptr_name = PyUnicode_InternFromString("data_ptr")) &&
           (nbytes_name = PyUnicode_InternFromString("nbytes")) &&
           (swap_name = PyUnicode_InternFromString("_swap_data_ptr_")) &&
           PyModule_AddType(module, &hold_type) == 0;
}
