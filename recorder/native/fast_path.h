#ifndef MEMVIEWER_FAST_PATH_H
#define MEMVIEWER_FAST_PATH_H

#include <Python.h>

int fast_path_add(PyObject *module);

#endif
