/* Python objects as memory for the library: a contiguous buffer as it is, and the rest by a loan
 * from rdmakv._memory. */
#include "client/python/native/binding.h"

/* ---- Buffers */

/* Field names stand between colons, and may hold any letter. */
static bool holds_objects(const char *format)
{
    for (bool in_name = false; *format; format++) {
        in_name ^= *format == ':';
        if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

/* Such as "5w", NumPy's strings of five characters. A record's format ends in a brace. */
static bool holds_text(const char *format)
{
    size_t length = strlen(format);
    return length > 0 && (format[length - 1] == 'w' || format[length - 1] == 'u');
}

/* NumPy has no format for some types: datetime64, but also StringDType, whose items are pointers.
 * Gives 1 for those with pointers, 0 for the others, and -1 if it has raised. */
static int dtype_holds_objects(PyObject *object)
{
    if (!PyObject_HasAttrString(object, "dtype"))
        return 0;
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    PyObject *answer = dtype ? PyObject_GetAttrString(dtype, "hasobject") : NULL;
    int holds = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    Py_XDECREF(dtype);
    return holds;
}

static bool check_view(PyObject *object, const Py_buffer *view, bool writable)
{
    const char *name = Py_TYPE(object)->tp_name;
    int objects = view->format ? holds_objects(view->format) : dtype_holds_objects(object);
    if (objects > 0)
        PyErr_Format(PyExc_TypeError, "the %s holds Python objects, not their bytes", name);
    else if (objects < 0)
        return false;
    else if (view->format && holds_text(view->format))
        PyErr_Format(PyExc_TypeError,
                     "the %s holds text as UTF-32, but a value is bytes; encode() each string",
                     name);
    else if (writable && view->readonly)
        PyErr_Format(PyExc_TypeError, "the %s is read-only, so no value can go into it", name);
    else
        return true;
    return false;
}

/* 1 if it has the view, and -1 if it has raised. 0 for an array that has DLPack instead: one on a
 * device may claim to be a buffer, and then refuse. */
static int get_view(PyObject *object, bool writable, Py_buffer *view)
{
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear();
        bool has_dlpack = PyObject_HasAttrString(object, "__dlpack__");
        if (PyObject_GetBuffer(object, view, PyBUF_STRIDES) < 0) {
            if (!has_dlpack)
                return -1;
            PyErr_Clear();
            view->obj = NULL;
            return 0;
        }
    }
    if (check_view(object, view, writable))
        return 1;
    PyBuffer_Release(view);
    return -1;
}

static void describe_view(struct rkv_py_memory *memory)
{
    const Py_buffer *view = &memory->view;
    memory->data = view->buf;
    memory->place = (uintptr_t)view->buf;
    memory->size = view->len;
    memory->item_bytes = view->itemsize;
    memory->rows = view->ndim > 1 ? view->shape[0] : -1;
    memory->is_bytes =
        view->ndim == 1 && view->format && view->format[0] == 'B' && view->format[1] == '\0';
}

/* ---- Loans */

static bool describe_loan(struct rkv_py_memory *memory)
{
    PyObject *layout = PyObject_CallMethod(memory->loan, "layout", NULL);
    unsigned long long address, place;
    int is_bytes;
    bool described = layout && PyArg_ParseTuple(layout, "KKnnnp", &address, &place, &memory->size,
                                                &memory->item_bytes, &memory->rows, &is_bytes);
    Py_XDECREF(layout);
    if (!described)
        return false;
    static char nothing; /* An empty tensor has no address. */
    memory->data = address ? (char *)(uintptr_t)address : &nothing;
    memory->place = (uintptr_t)place;
    memory->is_bytes = is_bytes;
    return true;
}

static bool borrow(PyObject *object, enum rkv_py_purpose purpose, struct rkv_py_memory *memory)
{
    static PyObject *lend;
    if (!lend) {
        PyObject *module = PyImport_ImportModule("rdmakv._memory");
        lend = module ? PyObject_GetAttrString(module, "lend") : NULL;
        Py_XDECREF(module);
    }
    memory->loan = lend ? PyObject_CallFunction(lend, "Oi", object, purpose) : NULL;
    if (memory->loan && !describe_loan(memory))
        Py_CLEAR(memory->loan);
    return memory->loan != NULL;
}

/* ---- Either */

bool rkv_py_memory_take(PyObject *object, enum rkv_py_purpose purpose, struct rkv_py_memory *memory)
{
    memory->view.obj = memory->loan = NULL;
    /* numpy.str_ is a str that offers its characters as a buffer. */
    if (PyObject_CheckBuffer(object) && !PyUnicode_Check(object)) {
        int viewed = get_view(object, purpose != RKV_PY_FOR_PUT, &memory->view);
        if (viewed < 0)
            return false;
        if (viewed && PyBuffer_IsContiguous(&memory->view, 'C')) {
            describe_view(memory);
            return true;
        }
        PyBuffer_Release(&memory->view);
    }
    return borrow(object, purpose, memory);
}

bool rkv_py_memory_is_array(const struct rkv_py_memory *memory)
{
    PyObject *object = memory->view.obj;
    if (!object)
        return memory->loan != NULL;
    return !PyByteArray_Check(object) && !PyMemoryView_Check(object) &&
           PyObject_HasAttrString(object, "__array_interface__");
}

void rkv_py_memory_release(struct rkv_py_memory *memory)
{
    PyBuffer_Release(&memory->view);
    Py_CLEAR(memory->loan);
}
