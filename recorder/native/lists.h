#ifndef MEMVIEWER_LISTS_H
#define MEMVIEWER_LISTS_H

#include <Python.h>

/* Takes over `item`. After any failure the list is NULL, with the error set. */
static inline void append(PyObject **list, PyObject *item) {
    if (!item || (*list && PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
    Py_XDECREF(item);
}

#endif
