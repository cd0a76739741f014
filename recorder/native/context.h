/* What a thread is doing when it allocates: its module, its operator, its autograd node and the shape
 * that it asks for. Nothing here is visible from Python, so Dynamo has nothing to trace or guard on. */
#ifndef MEMVIEWER_CONTEXT_H
#define MEMVIEWER_CONTEXT_H

#include <Python.h>

#include "step_log.h"

/* These two need the GIL, and not the lock. `address_of` gives a tensor's storage address, or is None.
 * `guard_type` is torch's DisableTorchFunction. */
bool context_open(PyObject *module_type, PyObject *optimizer_type, PyObject *tensor_type, PyObject *address_of,
                  PyObject *guard_type);
void context_close(void);

/* False where this torch lacks the callbacks for them, or lays out its records in an unknown way. */
bool context_knows_operators(void);

/* The rest need the lock. */

/* Operators and nodes are followed only during a trace, since that costs at each of them. */
void context_follow_operators(bool follow);

/* Fill in `module` and `flags`, and during a trace the operator and the node. */
void context_describe(StepEvent *event);

/* Fill in the shape, if the thread has just worked out one that needs a block of this size. */
void context_take_shape(StepEvent *event, bool exact);

#endif
