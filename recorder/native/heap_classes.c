/* What the walker needs to know of a class, worked out once in each dump. */
#include "heap.h"

#include <frameobject.h>
#include <structmember.h>

#define GC_HEADER 16
#define MANAGED_DICT_HEADER 16
#define ALIGNMENT 16

/* Their `__sizeof__` is known to be harmless, and includes a buffer. */
static const char *const MEASURED[] = {
    "dict", "set", "frozenset", "str", "int", "bytearray", "collections.deque", "collections.OrderedDict",
    "array.array", "_io.BytesIO", "_io.BufferedReader", "_io.BufferedWriter", "_io.BufferedRandom", NULL};

static Author author_of(PyObject *namespace, const char *key) {
    PyObject *module = namespace && PyDict_Check(namespace) ? PyDict_GetItemString(namespace, key) : NULL;
    PyObject *author = module && PyUnicode_CheckExact(module) ? PyDict_GetItem(walk.authors, module) : NULL;
    return author ? (Author)PyLong_AsLong(author) : OF_A_LIBRARY;
}

Author author_of_class(PyTypeObject *type) {
    return type->tp_flags & Py_TPFLAGS_HEAPTYPE ? author_of(type->tp_dict, "__module__") : OF_A_LIBRARY;
}

Author author_of_function(PyObject *function) { return author_of(PyFunction_GET_GLOBALS(function), "__name__"); }

static Kind kind_of(PyTypeObject *type) {
    const KnownClasses *known = &walk.known;
    const struct {
        PyTypeObject *base;
        Kind kind;
    } exact[] = {
        {&PyLong_Type, IS_NUMBER}, {&PyFloat_Type, IS_NUMBER}, {&PyComplex_Type, IS_NUMBER},
        {&PyBool_Type, IS_NUMBER}, {&PyUnicode_Type, IS_TEXT}, {&PyBytes_Type, IS_TEXT},
        {&PyByteArray_Type, IS_TEXT}, {&PyCell_Type, IS_CELL}, {&PyFunction_Type, IS_FUNCTION},
        {&PyCode_Type, IS_CODE}, {&PyFrame_Type, IS_FRAME}, {&PyGen_Type, IS_GENERATOR},
        {&PyCoro_Type, IS_GENERATOR}, {&PyAsyncGen_Type, IS_GENERATOR}, {&PyTraceBack_Type, IS_TRACEBACK},
        {&PyMethodDescr_Type, IS_DESCRIPTOR}, {&PyClassMethodDescr_Type, IS_DESCRIPTOR},
        {&PyGetSetDescr_Type, IS_DESCRIPTOR}, {&PyMemberDescr_Type, IS_DESCRIPTOR},
        {&PyWrapperDescr_Type, IS_DESCRIPTOR}, {&PyProperty_Type, IS_DESCRIPTOR},
        {&PyInstanceMethod_Type, IS_DESCRIPTOR},
    }, inherited[] = {
        {&PyType_Type, IS_CLASS}, {known->tensor, IS_TENSOR}, {known->storage, IS_STORAGE},
        {known->context, IS_CONTEXT}, {known->module, IS_MODULE}, {known->optimizer, IS_OPTIMIZER},
        {known->saved_tensor, IS_SAVED_TENSOR},
        {known->array, IS_ARRAY}, {known->scalar, IS_NUMBER}, {&PyList_Type, IS_LIST}, {&PyTuple_Type, IS_TUPLE},
        {&PyDict_Type, IS_DICT}, {&PySet_Type, IS_SET}, {&PyFrozenSet_Type, IS_SET}, {known->deque, IS_DEQUE},
        {(PyTypeObject *)PyExc_BaseException, IS_EXCEPTION}, {known->cache, IS_CACHE},
        {known->thread_local, IS_THREAD_LOCAL}, {known->text_file, IS_TEXT_FILE}, {known->mapping, IS_MAPPING},
    };
    for (size_t at = 0; at < Py_ARRAY_LENGTH(exact); at++)
        if (type == exact[at].base) return exact[at].kind;
    for (size_t at = 0; at < Py_ARRAY_LENGTH(inherited); at++)
        if (inherited[at].base && PyType_IsSubtype(type, inherited[at].base)) return inherited[at].kind;
    /* The classes of autograd nodes have no common base. */
    return known->node && type->tp_dealloc == known->node->tp_dealloc ? IS_NODE : IS_PLAIN;
}

static PyCFunction method_of(PyTypeObject *type, const char *name) {
    for (PyMethodDef *method = type->tp_methods; method && method->ml_name; method++)
        if (!strcmp(method->ml_name, name) && method->ml_flags == METH_NOARGS) return method->ml_meth;
    return NULL;
}

static PyCFunction measure_of(PyTypeObject *type, Kind kind) {
    /* It leaves its buffer out of its size. */
    if (kind == IS_TEXT_FILE) return method_of(walk.known.text_file, "tell");
    for (; type; type = type->tp_base) {
        bool is_standard = !(type->tp_flags & Py_TPFLAGS_HEAPTYPE) || type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE;
        for (const char *const *name = MEASURED; is_standard && *name; name++)
            if (!strcmp(type->tp_name, *name)) return method_of(type, "__sizeof__");
    }
    return NULL;
}

/* That of the nearest base that is not written in Python, unless all of its references have names. */
static traverseproc traverse_of(PyTypeObject *type, Kind kind) {
    if (kind == IS_LIST || kind == IS_TUPLE || kind == IS_DICT || kind == IS_TENSOR) return NULL;
    traverseproc of_python_classes = walk.known.python_class->tp_traverse;
    while (type && type->tp_traverse == of_python_classes) type = type->tp_base;
    return type && PyType_IS_GC(type) ? type->tp_traverse : NULL;
}

/* Slots, and the like in classes written in C. A class with no part in the collector may hold stale ones. */
static void list_members(PyTypeObject *type, Class *class) {
    class->first_member = (uint32_t)walk.members.count;
    bool has_own_reading = class->kind == IS_FUNCTION || class->kind == IS_CLASS || class->kind == IS_DESCRIPTOR ||
                           class->kind == IS_FRAME || class->kind == IS_GENERATOR || class->kind == IS_TRACEBACK;
    for (; type && !has_own_reading && PyType_IS_GC(type); type = type->tp_base) {
        for (PyMemberDef *member = type->tp_members; member && member->name; member++) {
            bool is_reference = member->type == T_OBJECT || member->type == T_OBJECT_EX;
            if (is_reference && strcmp(member->name, "__dict__") && strcmp(member->name, "__weakref__") &&
                !(class->kind == IS_TUPLE && member->offset >= (Py_ssize_t)offsetof(PyTupleObject, ob_item)))
                *ADD(walk.members, PyMemberDef *) = member;
        }
    }
    class->members = (uint32_t)walk.members.count - class->first_member;
}

static PyObject *fields_of(PyTypeObject *type) {
    for (; type && type->tp_flags & Py_TPFLAGS_HEAPTYPE; type = type->tp_base) {
        PyObject *fields = PyDict_GetItemString(type->tp_dict, "_fields");
        if (fields) return PyTuple_CheckExact(fields) ? fields : NULL;
    }
    return NULL;
}

static Class describe(PyTypeObject *type) {
    Class class = {type, kind_of(type), author_of_class(type)};
    class.header = PyType_IS_GC(type) ? GC_HEADER : 0;
#if PY_VERSION_HEX >= 0x030B0000
    if (type->tp_flags & Py_TPFLAGS_MANAGED_DICT) class.header += MANAGED_DICT_HEADER;
#endif
    class.measure = measure_of(type, class.kind);
    class.traverse = traverse_of(type, class.kind);
    class.fields = class.kind == IS_TUPLE ? fields_of(type) : NULL;
    list_members(type, &class);
    return class;
}

Class class_of(PyTypeObject *type) {
    uint32_t number = map_get(&walk.class_numbers, (uintptr_t)type);
    if (!number) {
        Class class = describe(type);
        *ADD(walk.classes, Class) = class;
        number = map_add(&walk.class_numbers, (uintptr_t)type)->value = (uint32_t)walk.classes.count;
    }
    return ITEM(walk.classes, Class, number - 1);
}

static int64_t measured(PyObject *object, PyCFunction measure) {
    PyObject *result = measure(object, NULL);
    int64_t size = result ? PyLong_AsLongLong(result) : 0;
    Py_XDECREF(result);
    if (!result || size < 0) PyErr_Clear(); /* a closed file */
    return Py_MAX(size, 0);
}

int64_t size_of(PyObject *object, const Class *class) {
    PyTypeObject *type = class->type;
    int64_t size = type->tp_basicsize;
    if (type == &PyUnicode_Type && PyUnicode_IS_COMPACT_ASCII(object))
        size = (int64_t)sizeof(PyASCIIObject) + PyUnicode_GET_LENGTH(object) + 1;
    else if (class->measure)
        size = Py_MAX(size, measured(object, class->measure));
    else if (class->kind == IS_LIST)
        size += Py_MAX(((PyListObject *)object)->allocated, 0) * (int64_t)sizeof(PyObject *);
    else if (class->kind == IS_TUPLE || class->kind == IS_CODE || PyBytes_Check(object))
        size += type->tp_itemsize ? Py_SIZE(object) * type->tp_itemsize : 0;
    return (size + (int64_t)class->header + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

/* Sets aside what would lead from the program into all libraries, or from anywhere into the recorder. */
bool set_aside(PyObject *target, const Class *class) {
    if (class->kind == IS_CLASS && walk.in_program && author_of_class((PyTypeObject *)target) != OF_THE_USER) {
        if (mark(target, FIRST_FLAG)) *ADD(walk.library_classes, PyObject *) = target;
        return true;
    }
    bool has_closure = class->kind == IS_FUNCTION && PyFunction_GET_CLOSURE(target);
    if (walk.in_recorder || (has_closure ? author_of_function(target) : class->author) != OF_THE_RECORDER) return false;
    *ADD(walk.recorder_objects, PyObject *) = target;
    return true;
}
