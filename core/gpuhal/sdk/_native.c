/* Runs the C calls of one sample with the GIL given up once. runner.py builds the plan. */

#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

/* Passing every integer and pointer as a 64-bit word is right on these two ABIs. */
#if !defined(__LP64__) || !(defined(__x86_64__) || defined(__aarch64__))
#error "only for x86-64 and AArch64; gpuhal uses its Python path elsewhere"
#endif

#define MOST_ARGUMENTS 6
#define EXACT_IN_A_DOUBLE 9007199254740992.0 /* 2 ** 53 */

typedef uint64_t word;

struct call {
    int (*function)(word, word, word, word, word, word);
    int *status;
    word count;
    const void *cells[MOST_ARGUMENTS];
    word sizes[MOST_ARGUMENTS];
};

struct value {
    const int *status;
    const void *cell;
    word type; /* the code that ctypes gives it */
    word size;
    int64_t multiplier;
    double divisor, low, high;
};

static word unsigned_at(const void *cell, word size)
{
    switch (size) {
    case 1: { uint8_t v; memcpy(&v, cell, 1); return v; }
    case 2: { uint16_t v; memcpy(&v, cell, 2); return v; }
    case 4: { uint32_t v; memcpy(&v, cell, 4); return v; }
    default: { uint64_t v; memcpy(&v, cell, 8); return v; }
    }
}

static void make_call(const struct call *call)
{
    word a[MOST_ARGUMENTS] = {0};
    for (word i = 0; i < call->count; i++)
        a[i] = unsigned_at(call->cells[i], call->sizes[i]);
    *call->status = call->function(a[0], a[1], a[2], a[3], a[4], a[5]);
}

/* A new reference; or NULL, with no exception set, for a value that Python must look at. */
static PyObject *plain_value(const struct value *value)
{
    word bits = unsigned_at(value->cell, value->size);
    word sign = (word)1 << (8 * value->size - 1);
    int whole = value->type != 'f' && value->type != 'd';
    double raw;

    if (value->type == 'f') {
        float single;
        memcpy(&single, value->cell, sizeof single);
        raw = single;
    } else if (value->type == 'd') {
        memcpy(&raw, value->cell, sizeof raw);
    } else if (value->type >= 'a') { /* lower case is signed */
        raw = (double)(int64_t)((bits ^ sign) - sign);
    } else if (value->size >= 4 && bits == (sign | (sign - 1))) {
        return NULL; /* all bits set: a placeholder */
    } else {
        raw = (double)bits;
    }

    double scaled = value->divisor != 0 ? raw / value->divisor : raw * (double)value->multiplier;
    if (!(scaled >= value->low && scaled <= value->high))
        return NULL;
    if (whole && (fabs(raw) >= EXACT_IN_A_DOUBLE || fabs(scaled) >= EXACT_IN_A_DOUBLE))
        return NULL;
    if (whole && value->divisor == 0)
        return PyLong_FromLongLong((long long)scaled);
    return PyFloat_FromDouble(scaled);
}

enum argument {
    CALLS, VALUES, NAMES, BLANK, WANTED, FINISH,
    SAMPLE_TYPE, TIME_SLOT, VALUES_SLOT, MISSING_SLOT, NOTHING_MISSING,
    KEEP_ALIVE, ARGUMENTS
};

static PyObject *plain_values(PyObject *const *given, const struct value *values, Py_ssize_t count)
{
    /* Copying a dict that has the names is quicker than growing one. */
    PyObject *found = PyDict_Copy(given[BLANK]);
    for (Py_ssize_t i = 0; found && i < count; i++) {
        PyObject *name = PyTuple_GetItem(given[NAMES], i);
        PyObject *number = name && !*values[i].status ? plain_value(&values[i]) : NULL;
        if (number ? PyDict_SetItem(found, name, number) < 0
                   : PyErr_Occurred() || PyDict_DelItem(found, name) < 0)
            Py_CLEAR(found);
        Py_XDECREF(number);
    }
    return found;
}

/* Sample(time.time(), found), without the cost of a Python frame. */
static PyObject *whole_sample(PyObject *const *given, PyObject *found)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    PyObject *time = PyFloat_FromDouble((double)now.tv_sec + (double)now.tv_nsec / 1e9);
    PyObject *sample = time ? PyType_GenericAlloc((PyTypeObject *)given[SAMPLE_TYPE], 0) : NULL;
    if (sample && (PyObject_SetAttr(sample, given[TIME_SLOT], time) < 0 ||
                   PyObject_SetAttr(sample, given[VALUES_SLOT], found) < 0 ||
                   PyObject_SetAttr(sample, given[MISSING_SLOT], given[NOTHING_MISSING]) < 0))
        Py_CLEAR(sample);
    Py_XDECREF(time);
    return sample;
}

static PyObject *run(PyObject *module, PyObject *const *given, Py_ssize_t count)
{
    char *calls, *values;
    Py_ssize_t calls_size, values_size, wanted;
    (void)module;

    if (count != ARGUMENTS || !PyType_Check(given[SAMPLE_TYPE])) {
        PyErr_SetString(PyExc_TypeError, "this extension was built for another runner.py");
        return NULL;
    }
    if (PyBytes_AsStringAndSize(given[CALLS], &calls, &calls_size) < 0 ||
        PyBytes_AsStringAndSize(given[VALUES], &values, &values_size) < 0 ||
        ((wanted = PyLong_AsSsize_t(given[WANTED])) == -1 && PyErr_Occurred()))
        return NULL;

    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < (size_t)calls_size / sizeof(struct call); i++)
        make_call((const struct call *)calls + i);
    Py_END_ALLOW_THREADS

    count = values_size / (Py_ssize_t)sizeof(struct value);
    PyObject *found = plain_values(given, (const struct value *)values, count);
    if (!found)
        return NULL;
    PyObject *sample = PyDict_Size(found) == wanted
                           ? whole_sample(given, found)
                           : PyObject_CallFunctionObjArgs(given[FINISH], found, NULL);
    Py_DECREF(found);
    return sample;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, "Run one sample's calls."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "gpuhal.sdk._native", .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModuleDef_Init(&definition);
}
