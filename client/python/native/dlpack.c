/* DLPack, the C interface by which array libraries lend each other memory. The structs are those of
 * its major version 1, and of the unversioned form before it. */
#include "client/python/native/binding.h"

#define DIMENSIONS_MAX 64
#define FLAG_READ_ONLY 1
#define FLAG_IS_COPIED 2

struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape;
    const int64_t *strides; /* in elements; NULL for row order with no gaps */
    uint64_t byte_offset;
};

struct dl_unversioned {
    struct dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_unversioned *);
};

struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    struct dl_tensor tensor;
};

/* The tensor in a capsule, or NULL once it has raised. */
static const struct dl_tensor *open_capsule(PyObject *capsule, uint64_t *flags)
{
    *flags = 0;
    if (PyCapsule_IsValid(capsule, "dltensor"))
        return PyCapsule_GetPointer(capsule, "dltensor");
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        PyErr_SetString(PyExc_TypeError, "__dlpack__() gave no unused DLPack capsule");
        return NULL;
    }
    const struct dl_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed->major != 1) {
        PyErr_Format(PyExc_TypeError, "the tensor uses DLPack %u, but only 1 is known",
                     managed->major);
        return NULL;
    }
    *flags = managed->flags;
    return &managed->tensor;
}

static PyObject *to_tuple(const int64_t *numbers, int32_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (number)
            PyTuple_SET_ITEM(tuple, i, number);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* The capsule is not marked as used, so it goes on owning the memory, and frees it as it dies. */
PyObject *rkv_py_read_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    uint64_t flags;
    const struct dl_tensor *tensor = open_capsule(capsule, &flags);
    if (!tensor)
        return NULL;
    int32_t count = tensor->dimensions;
    if (count < 0 || count > DIMENSIONS_MAX || (count > 0 && !tensor->shape))
        return PyErr_Format(PyExc_ValueError, "the tensor has no shape of 0 to %d dimensions",
                            DIMENSIONS_MAX);
    unsigned long long address = (uintptr_t)tensor->data + tensor->byte_offset;
    /* A write to the producer's copy would be lost. */
    bool writable = !(flags & (FLAG_READ_ONLY | FLAG_IS_COPIED));
    return Py_BuildValue("Ki(iii)NNO", address, tensor->device_type, tensor->code, tensor->bits,
                         tensor->lanes, to_tuple(tensor->shape, count),
                         tensor->strides ? to_tuple(tensor->strides, count) : Py_NewRef(Py_None),
                         writable ? Py_True : Py_False);
}

/* ---- Copies between memory with gaps and memory without */

struct axis {
    Py_ssize_t count, stride;
};

static void copy_runs(char *strided, char *packed, size_t run, const struct axis *axes,
                      Py_ssize_t count, bool packing)
{
    Py_ssize_t at[DIMENSIONS_MAX] = {0};
    for (Py_ssize_t axis = 0; axis >= 0; packed += run) {
        memcpy(packing ? packed : strided, packing ? strided : packed, run);
        for (axis = count - 1; axis >= 0; axis--) {
            if (++at[axis] < axes[axis].count) {
                strided += axes[axis].stride;
                break;
            }
            strided -= (axes[axis].count - 1) * axes[axis].stride;
            at[axis] = 0;
        }
    }
}

PyObject *rkv_py_copy_strided(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    unsigned long long strided, packed;
    Py_ssize_t run;
    PyObject *shape, *strides;
    int packing;
    if (!PyArg_ParseTuple(arguments, "KnO!O!Kp", &strided, &run, &PyTuple_Type, &shape,
                          &PyTuple_Type, &strides, &packed, &packing))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(shape);
    if (count > DIMENSIONS_MAX || count != PyTuple_GET_SIZE(strides))
        return PyErr_Format(PyExc_ValueError, "the shape and the strides do not match");
    struct axis axes[DIMENSIONS_MAX];
    for (Py_ssize_t i = 0; i < count; i++) {
        axes[i].count = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, i));
        axes[i].stride = PyErr_Occurred() ? 0 : PyLong_AsSsize_t(PyTuple_GET_ITEM(strides, i));
        if (PyErr_Occurred())
            return NULL;
        if (axes[i].count <= 0)
            Py_RETURN_NONE;
    }
    while (count > 0 && axes[count - 1].stride == run)
        run *= axes[--count].count;
    PyThreadState *thread = PyEval_SaveThread();
    copy_runs((char *)(uintptr_t)strided, (char *)(uintptr_t)packed, (size_t)run, axes, count,
              packing);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}
