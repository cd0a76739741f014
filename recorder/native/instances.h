/* The only file that knows where CPython keeps an instance's attributes. Asking for `__dict__` would make a
 * dictionary for each instance that has none, and so enlarge the program. */
#ifndef MEMVIEWER_INSTANCES_H
#define MEMVIEWER_INSTANCES_H

#include <Python.h>

#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_dict.h>
#endif

/* At most one of the two is set. */
typedef struct {
    PyObject *dict;
    PyObject **values; /* in the order of the names that its class shares; NULL where one is not set */
} Attributes;

static inline Attributes attributes_of(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
#if PY_VERSION_HEX >= 0x030B0000
    if (type->tp_flags & Py_TPFLAGS_MANAGED_DICT) {
        void **before = (void **)object;
#if PY_VERSION_HEX < 0x030C0000
        if (before[-4]) return (Attributes){NULL, before[-4]};
#elif PY_VERSION_HEX < 0x030D0000
        if ((uintptr_t)before[-3] & 1) return (Attributes){NULL, (PyObject **)((char *)before[-3] + 1)};
#else
        PyDictValues *inline_values = (PyDictValues *)((char *)object + type->tp_basicsize);
        if (!before[-3] && type->tp_flags & Py_TPFLAGS_INLINE_VALUES && inline_values->valid)
            return (Attributes){NULL, inline_values->values};
#endif
        return (Attributes){before[-3]};
    }
#endif
    PyObject **place = type->tp_dictoffset ? _PyObject_GetDictPtr(object) : NULL;
    return (Attributes){place ? *place : NULL};
}

#if PY_VERSION_HEX >= 0x030B0000

static inline Py_ssize_t shared_name_count(PyTypeObject *type) {
    return ((PyHeapTypeObject *)type)->ht_cached_keys->dk_nentries;
}

static inline PyObject *shared_name(PyTypeObject *type, Py_ssize_t number) {
    PyDictKeysObject *keys = ((PyHeapTypeObject *)type)->ht_cached_keys;
    return ((PyDictUnicodeEntry *)&keys->dk_indices[(size_t)1 << keys->dk_log2_index_bytes])[number].me_key;
}

#else

static inline Py_ssize_t shared_name_count(PyTypeObject *type) { return 0; }
static inline PyObject *shared_name(PyTypeObject *type, Py_ssize_t number) { return NULL; }

#endif

#endif
