/* The only file that knows how CPython lays out its frames.
 *
 * torch allocates with the GIL released, and taking it back would double the hook's cost. A thread may
 * read its own frames without it: nobody else changes them, and they keep their code objects alive.
 */
#ifndef MEMVIEWER_FRAMES_H
#define MEMVIEWER_FRAMES_H

#include <Python.h>
#include <frameobject.h>
#include <stdbool.h>

#if PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "the allocation hook knows the frames of CPython 3.10 to 3.14, with a GIL"
#endif

#if PY_VERSION_HEX < 0x030B0000

typedef PyFrameObject Frame;

static inline Frame *frame_innermost(PyThreadState *thread) { return thread->frame; }
static inline Frame *frame_caller(Frame *frame) { return frame->f_back; }
static inline bool frame_is_visible(Frame *frame) { return true; }
static inline PyCodeObject *frame_code(Frame *frame) { return frame->f_code; }
static inline int frame_offset(Frame *frame) { return frame->f_lasti * 2; }
static inline PyObject *code_first_local(PyCodeObject *code) { return PyTuple_GET_ITEM(code->co_varnames, 0); }

static inline PyObject *frame_raw_slot(Frame *frame, Py_ssize_t number) { return frame->f_localsplus[number]; }
/* A generator shows its frame as an object of its own. */
static inline Frame *frame_of_object(PyObject *object) { return PyFrame_Check(object) ? (Frame *)object : NULL; }

/* A frame's slots are its locals, then its cells, then the variables of its closure. */
static inline Py_ssize_t code_slot_count(PyCodeObject *code) {
    return code->co_nlocals + PyTuple_GET_SIZE(code->co_cellvars) + PyTuple_GET_SIZE(code->co_freevars);
}

static inline PyObject *code_slot_name(PyCodeObject *code, Py_ssize_t number) {
    Py_ssize_t cell = number - code->co_nlocals, free = cell - PyTuple_GET_SIZE(code->co_cellvars);
    if (cell < 0) return PyTuple_GET_ITEM(code->co_varnames, number);
    return free < 0 ? PyTuple_GET_ITEM(code->co_cellvars, cell) : PyTuple_GET_ITEM(code->co_freevars, free);
}

/* An argument that a closure shares has moved to a cell behind the locals. */
static inline PyObject *frame_slot(Frame *frame, int number) {
    PyCodeObject *code = frame->f_code;
    for (int cell = 0; code->co_cell2arg && cell < PyTuple_GET_SIZE(code->co_cellvars); cell++)
        if (code->co_cell2arg[cell] == number) return frame->f_localsplus[code->co_nlocals + cell];
    return frame->f_localsplus[number];
}

/* One word that tells apart all instructions of all live code objects. */
static inline uint64_t frame_place(Frame *frame) {
    return (uintptr_t)frame->f_code ^ ((uint64_t)frame->f_lasti << 47);
}

#else

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif
#include <internal/pycore_frame.h>

typedef _PyInterpreterFrame Frame;

static inline Frame *frame_caller(Frame *frame) { return frame->previous; }
/* False for the interpreter's shims, which may have no code object. */
static inline bool frame_is_visible(Frame *frame) { return !_PyFrame_IsIncomplete(frame); }
static inline int frame_offset(Frame *frame) { return _PyInterpreterFrame_LASTI(frame) * 2; }

static inline PyObject *code_first_local(PyCodeObject *code) {
    return PyTuple_GET_ITEM(code->co_localsplusnames, 0);
}

static inline PyObject *frame_slot(Frame *frame, int number) {
#if PY_VERSION_HEX >= 0x030E0000
    _PyStackRef slot = frame->localsplus[number];
    return PyStackRef_IsNull(slot) ? NULL : PyStackRef_AsPyObjectBorrow(slot);
#else
    return frame->localsplus[number];
#endif
}

static inline PyObject *frame_raw_slot(Frame *frame, Py_ssize_t number) {
#if PY_VERSION_HEX >= 0x030E0000
    return (PyObject *)(frame->localsplus[number].bits & ~(uintptr_t)Py_TAG_BITS);
#else
    return frame->localsplus[number];
#endif
}

/* Of a frame object, or of a generator or coroutine, which all keep theirs in the same place. */
static inline Frame *frame_of_object(PyObject *object) {
    if (PyFrame_Check(object)) return ((PyFrameObject *)object)->f_frame;
    PyGenObject *generator = (PyGenObject *)object;
    return generator->gi_frame_state < FRAME_CLEARED ? (Frame *)&generator->gi_iframe : NULL;
}

static inline Py_ssize_t code_slot_count(PyCodeObject *code) { return code->co_nlocalsplus; }

static inline PyObject *code_slot_name(PyCodeObject *code, Py_ssize_t number) {
    return PyTuple_GET_ITEM(code->co_localsplusnames, number);
}

#if PY_VERSION_HEX < 0x030D0000
static inline Frame *frame_innermost(PyThreadState *thread) { return thread->cframe->current_frame; }
static inline PyCodeObject *frame_code(Frame *frame) { return frame->f_code; }
static inline uint64_t frame_place(Frame *frame) { return (uintptr_t)frame->prev_instr; }
#else
static inline Frame *frame_innermost(PyThreadState *thread) { return thread->current_frame; }
static inline PyCodeObject *frame_code(Frame *frame) { return _PyFrame_GetCode(frame); }
static inline uint64_t frame_place(Frame *frame) { return (uintptr_t)frame->instr_ptr; }
#endif

#endif

/* A local variable, borrowed, or NULL while it is unset. */
static inline PyObject *frame_local(Frame *frame, int number) {
    PyObject *value = frame_slot(frame, number);
    return value && PyCell_Check(value) ? ((PyCellObject *)value)->ob_ref : value;
}

/* NULL on a thread that Python does not know, and while Python frees other threads' states. */
static inline Frame *frame_of_this_thread(void) {
    PyThreadState *thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    return thread ? frame_innermost(thread) : NULL;
}

#endif
