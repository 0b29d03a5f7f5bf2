/* Whether the buffers of a get share a byte. Bytes written twice would pass for two hits. */
#include "client/python/native/binding.h"

struct extent {
    uintptr_t start, end;
};

static int compare_extents(const void *one, const void *other)
{
    const struct extent *a = one, *b = other;
    return (a->start > b->start) - (a->start < b->start);
}

static bool ascend(const struct extent *extents, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        if (extents[i].start < extents[i - 1].end)
            return false;
    }
    return true;
}

/* It may sort them, and needs no GIL. */
static bool are_apart(struct extent *extents, size_t count)
{
    if (ascend(extents, count))
        return true;
    qsort(extents, count, sizeof *extents, compare_extents);
    return ascend(extents, count);
}

/* Those of the contiguous buffers, to be freed; or NULL once it has raised. */
static struct extent *list_extents(const struct rkv_py_batch *batch, size_t *count, bool *gaps)
{
    struct extent *extents = PyMem_New(struct extent, batch->memory_count);
    if (!extents)
        PyErr_NoMemory();
    *count = 0;
    *gaps = false;
    for (size_t i = 0; extents && i < batch->memory_count; i++) {
        const struct rkv_py_memory *memory = &batch->memories[i];
        *gaps |= !memory->place && memory->size;
        if (memory->place && memory->size)
            extents[(*count)++] =
                (struct extent){memory->place, memory->place + (size_t)memory->size};
    }
    return extents;
}

PyObject *rkv_py_extents(struct rkv_py_batch *batch, PyObject *Py_UNUSED(unused))
{
    size_t count;
    bool gaps;
    struct extent *extents = list_extents(batch, &count, &gaps);
    if (!extents)
        return NULL;
    PyObject *bytes =
        gaps ? Py_NewRef(Py_None)
             : PyBytes_FromStringAndSize((char *)extents, (Py_ssize_t)(count * sizeof *extents));
    PyMem_Free(extents);
    return bytes;
}

PyObject *rkv_py_extents_are_apart(PyObject *Py_UNUSED(module), PyObject *extents)
{
    Py_buffer view;
    if (PyObject_GetBuffer(extents, &view, PyBUF_WRITABLE) < 0)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool apart = are_apart(view.buf, (size_t)view.len / sizeof(struct extent));
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&view);
    return PyBool_FromLong(apart);
}

PyObject *rkv_py_places(struct rkv_py_batch *batch, PyObject *Py_UNUSED(unused))
{
    PyObject *places = PyList_New(0);
    for (size_t i = 0; places && i < batch->memory_count; i++) {
        const struct rkv_py_memory *memory = &batch->memories[i];
        if (!memory->size)
            continue;
        PyObject *place = memory->place
                              ? Py_BuildValue("Kn", (unsigned long long)memory->place, memory->size)
                              : PyObject_CallMethod(memory->loan, "footprint", NULL);
        if (!place || PyList_Append(places, place) < 0)
            Py_CLEAR(places);
        Py_XDECREF(place);
    }
    return places;
}

/* Slices with gaps may interleave, which takes more than their ends to tell. -1 if it has raised.
 */
static int footprints_are_apart(struct rkv_py_batch *batch)
{
    PyObject *places = rkv_py_places(batch, NULL);
    PyObject *module = places ? PyImport_ImportModule("rdmakv._overlap") : NULL;
    PyObject *answer = module ? PyObject_CallMethod(module, "are_apart", "(O)", places) : NULL;
    int apart = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    Py_XDECREF(module);
    Py_XDECREF(places);
    return apart;
}

bool rkv_py_check_apart(struct rkv_py_batch *batch)
{
    if (batch->memory_count < 2)
        return true;
    size_t count;
    bool gaps;
    struct extent *extents = list_extents(batch, &count, &gaps);
    if (!extents)
        return false;
    int apart = are_apart(extents, count);
    PyMem_Free(extents);
    if (apart && gaps)
        apart = footprints_are_apart(batch);
    if (!apart)
        PyErr_SetString(PyExc_ValueError, "two of the buffers overlap; give each its own memory");
    return apart > 0;
}
