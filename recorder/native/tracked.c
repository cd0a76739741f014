/* The collector's lists are read in place. `gc.get_objects` would write to every object's count, and so
 * copy a forked worker's whole heap; it also leaves out what `gc.freeze` has frozen. */
#include "tracked.h"

#if PY_VERSION_HEX < 0x030E0000

typedef struct {
    uintptr_t next, previous;
} Link; /* PyGC_Head */

typedef struct {
    Link head;
    int threshold, count;
} Generation;

typedef struct {
    Generation generations[3];
    Link *youngest;
    Generation permanent;
} Collector; /* that part of its state */

bool for_each_tracked(void (*note)(PyObject *, void *), void *argument) {
    /* The newest object is last in the youngest generation. */
    PyObject *newest = PyList_New(0);
    Collector *collector = newest ? (Collector *)((Link *)newest - 1)->next : NULL;
    Py_XDECREF(newest);
    PyErr_Clear();
    if (!collector || collector->youngest != &collector->generations[0].head) return false;
    for (int age = 0; age < 4; age++) {
        Link *head = age < 3 ? &collector->generations[age].head : &collector->permanent.head;
        for (Link *link = (Link *)head->next; link != head; link = (Link *)link->next)
            if (Py_REFCNT((PyObject *)(link + 1))) note((PyObject *)(link + 1), argument);
    }
    return true;
}

#else

/* Its lists differ between releases of 3.14, so Python itself goes through them. */

typedef struct {
    void (*note)(PyObject *, void *);
    void *argument;
} Request;

static int pass_on(PyObject *object, void *argument) {
    Request *request = argument;
    request->note(object, request->argument);
    return 1;
}

bool for_each_tracked(void (*note)(PyObject *, void *), void *argument) {
    PyUnstable_GC_VisitObjects(pass_on, &(Request){note, argument});
    return true;
}

#endif
