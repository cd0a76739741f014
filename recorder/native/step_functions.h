#ifndef MEMVIEWER_STEP_FUNCTIONS_H
#define MEMVIEWER_STEP_FUNCTIONS_H

#include <Python.h>

/* Add the step log's functions to `_hook`. */
int step_functions_add(PyObject *module);

#endif
