#ifndef MEMVIEWER_HEAP_DUMP_H
#define MEMVIEWER_HEAP_DUMP_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

int heap_functions_add(PyObject *module);

#endif
