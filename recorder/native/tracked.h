/* The objects that Python's collector tracks. */
#ifndef MEMVIEWER_TRACKED_H
#define MEMVIEWER_TRACKED_H

#include <Python.h>
#include <stdbool.h>

/* `note` must make and free no tracked object. False where the collector's lists cannot be read. */
bool for_each_tracked(void (*note)(PyObject *object, void *argument), void *argument);

#endif
