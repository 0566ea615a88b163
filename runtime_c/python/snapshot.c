// Snapshots of plain data: the walk that gives a message, or one of its readers, a value of its own.
//
// A container that only the walk can reach is exclusive, and is kept. Any other is copied shallowly. Either
// way it is then private, so it waits on a stack until its children are replaced in the same way. Nothing
// recurses, so depth is no limit, and no other thread can change a container while it is being filled.
#include "array.h"

#include <structmember.h>

// As plain_data.Kind.
typedef enum kind {
  KIND_OTHER,      // goes by reference
  KIND_DATACLASS,  // attributes, and nothing else
  KIND_TUPLE,      // these five may be subclasses, with attributes too
  KIND_LIST,
  KIND_DICT,
  KIND_SET,
  KIND_BYTEARRAY,
  KIND_ARRAY_LIKE,  // a tensor, a DLPack object, or an array that cannot be a view of a buffer
  KIND_OBJECTS,     // an array of objects
} kind;

// A rough size for an item of a container, with the number that it may refer to.
#define ITEM_BYTES 32
#define SMALL_COUNT 16
#define KNOWN_TYPE_COUNT 256

typedef struct pending {
  PyObject* container;
  kind kind;
  bool is_exclusive;
} pending;

typedef struct copied {
  PyObject* original;
  PyObject* copy;
} copied;

typedef struct walker {
  dfpy_walk* walk;
  pending* stack;
  size_t stack_count, stack_size;
  // An open hash table, so that what occurs twice is copied once, and a cycle ends. It holds references.
  copied* copies;
  size_t copy_count, copies_size;
  PyObject* refills;  // a list of (dict or set, its new items), or NULL
  pending small_stack[SMALL_COUNT];
  copied small_copies[SMALL_COUNT];
} walker;

static size_t hash_address(const void* address) {
  return (size_t)(((uint64_t)(uintptr_t)address * 0x9E3779B97F4A7C15u) >> 32);
}

static bool is_atom(PyObject* value) {
  return PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyFloat_CheckExact(value) ||
         value == Py_None || PyBool_Check(value) || PyBytes_CheckExact(value);
}

static bool is_tuple_of_atoms(PyObject* value) {
  if (!PyTuple_CheckExact(value)) return false;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(value); index++) {
    if (!is_atom(PyTuple_GET_ITEM(value, index))) return false;
  }
  return true;
}

static uint64_t bytes_of_atom(PyObject* atom) {
  if (PyUnicode_CheckExact(atom)) return (uint64_t)PyUnicode_GET_LENGTH(atom) * PyUnicode_KIND(atom);
  return PyBytes_CheckExact(atom) ? (uint64_t)PyBytes_GET_SIZE(atom) : 0;
}

// Python is asked once about each type. A version tag is never used again, so the cache needs no reference.
static bool find_kind(PyObject* value, kind* found) {
  static struct {
    unsigned version;
    kind kind;
  } known[KNOWN_TYPE_COUNT];
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyDict_Type || type == &PyList_Type || type == &PyTuple_Type) {
    *found = type == &PyDict_Type ? KIND_DICT : type == &PyList_Type ? KIND_LIST : KIND_TUPLE;
  } else if (type == &PyArray_Type) {
    *found = PyArray_ISOBJECT((PyArrayObject*)value) ? KIND_OBJECTS : KIND_ARRAY_LIKE;
  } else if (type->tp_version_tag != 0 &&
             known[type->tp_version_tag % KNOWN_TYPE_COUNT].version == type->tp_version_tag) {
    *found = known[type->tp_version_tag % KNOWN_TYPE_COUNT].kind;
  } else {
    PyObject* number = PyObject_CallMethod(dfpy_hooks, "kind_of", "(O)", type);
    if (number == NULL) return false;
    *found = (kind)PyLong_AsLong(number);
    Py_DECREF(number);
    known[type->tp_version_tag % KNOWN_TYPE_COUNT].version = type->tp_version_tag;
    known[type->tp_version_tag % KNOWN_TYPE_COUNT].kind = *found;
  }
  return true;
}

static copied* find_copy(copied* table, size_t size, const PyObject* original) {
  size_t at = hash_address(original) & (size - 1);
  while (table[at].original != NULL && table[at].original != original) at = (at + 1) & (size - 1);
  return &table[at];
}

static bool remember_copy(walker* self, PyObject* original, PyObject* copy) {
  if (self->copies_size == 0) {
    self->copies = memset(self->small_copies, 0, sizeof self->small_copies);
    self->copies_size = SMALL_COUNT;
  } else if (2 * self->copy_count >= self->copies_size) {
    copied* larger = PyMem_Calloc(4 * self->copies_size, sizeof *larger);
    if (larger == NULL) return PyErr_NoMemory();
    for (const copied* each = self->copies; each < self->copies + self->copies_size; each++) {
      if (each->original != NULL) *find_copy(larger, 4 * self->copies_size, each->original) = *each;
    }
    if (self->copies != self->small_copies) PyMem_Free(self->copies);
    self->copies = larger;
    self->copies_size *= 4;
  }
  *find_copy(self->copies, self->copies_size, original) = (copied){Py_NewRef(original), Py_NewRef(copy)};
  self->copy_count++;
  return true;
}

static bool push(walker* self, pending entry) {
  if (self->stack_count == self->stack_size) {
    pending* larger = PyMem_Malloc(4 * self->stack_size * sizeof *larger);
    if (larger == NULL) return PyErr_NoMemory();
    memcpy(larger, self->stack, self->stack_size * sizeof *larger);
    if (self->stack != self->small_stack) PyMem_Free(self->stack);
    self->stack = larger;
    self->stack_size *= 4;
  }
  Py_INCREF(entry.container);
  self->stack[self->stack_count++] = entry;
  return true;
}

// The slots of an instance are the members of its classes that were written in Python.
#define EACH_SLOT(member, instance)                                                                        \
  for (PyTypeObject* base = Py_TYPE(instance); base->tp_flags & Py_TPFLAGS_HEAPTYPE; base = base->tp_base) \
    for (PyMemberDef* member = base->tp_members; member != NULL && member->name != NULL; member++)         \
      if (member->type == T_OBJECT_EX)

static PyObject** slot_of(PyObject* instance, const PyMemberDef* member) {
  return (PyObject**)((char*)instance + member->offset);
}

static bool has_dict(PyObject* instance) { return Py_TYPE(instance)->tp_dictoffset != 0; }

static int set_dict(PyObject* instance, PyObject* attributes) {
#ifdef Py_TPFLAGS_INLINE_VALUES
  // In early releases of CPython 3.13, PyObject_GenericSetDict() leaves attributes that are stored inside the
  // instance in force, and they hide the new dict. The __dict__ descriptor does not.
  if (PyType_HasFeature(Py_TYPE(instance), Py_TPFLAGS_INLINE_VALUES)) {
    PyObject* name = PyUnicode_InternFromString("__dict__");
    const int status = name != NULL ? PyObject_GenericSetAttr(instance, name, attributes) : -1;
    Py_XDECREF(name);
    return status;
  }
#endif
  return PyObject_GenericSetDict(instance, attributes, NULL);
}

// As a subclass's own __new__, __init__, __setattr__ and __copy__ could do anything, none of them is called.
static PyObject* copy_contents(PyObject* value, kind of) {
  if (PyDict_CheckExact(value)) return PyDict_Copy(value);
  if (PyList_CheckExact(value)) return PyList_GetSlice(value, 0, PY_SSIZE_T_MAX);
  if (of == KIND_OBJECTS) return PyArray_NewCopy((PyArrayObject*)value, NPY_CORDER);
  if (of == KIND_DATACLASS) return Py_TYPE(value)->tp_alloc(Py_TYPE(value), 0);
  if (of != KIND_TUPLE) return PyObject_CallMethod(dfpy_hooks, "copy_contents", "(O)", value);
  PyObject* items = PyTuple_New(PyTuple_GET_SIZE(value));
  for (Py_ssize_t index = 0; items != NULL && index < PyTuple_GET_SIZE(value); index++)
    PyTuple_SET_ITEM(items, index, Py_NewRef(PyTuple_GET_ITEM(value, index)));
  if (items == NULL || PyTuple_CheckExact(value)) return items;
  PyObject* arguments = Py_BuildValue("(N)", items);
  PyObject* copy = arguments != NULL ? PyTuple_Type.tp_new(Py_TYPE(value), arguments, NULL) : NULL;
  Py_XDECREF(arguments);
  return copy;
}

static PyObject* copy_shallowly(PyObject* value, kind of) {
  PyObject* copy = copy_contents(value, of);
  if (copy == NULL) return NULL;
  EACH_SLOT(member, value) Py_XSETREF(*slot_of(copy, member), Py_XNewRef(*slot_of(value, member)));
  if (!has_dict(value)) return copy;
  // The copy shares the __dict__ for now. fill_attributes() replaces it, like any other child.
  PyObject* attributes = PyObject_GenericGetDict(value, NULL);
  if (attributes == NULL || set_dict(copy, attributes) < 0) Py_CLEAR(copy);
  Py_XDECREF(attributes);
  return copy;
}

static bool has_weak_references(PyObject* value) {
  const Py_ssize_t offset = Py_TYPE(value)->tp_weaklistoffset;
  return offset != 0 && *(PyObject**)((char*)value + offset) != NULL;
}

static bool is_only_owner(PyObject* value, kind of) {
  if (Py_REFCNT(value) != 1 || has_weak_references(value)) return false;
  return of != KIND_OBJECTS || PyArray_CHKFLAGS((PyArrayObject*)value, NPY_ARRAY_OWNDATA | NPY_ARRAY_CARRAY);
}

// Some contents cannot be replaced where they are: a key, or an object in a masked or structured array. They
// are walked as a list, and put back at the end, when each key is complete and has its final hash.
static bool refill_later(walker* self, PyObject* container) {
  if (self->refills == NULL && (self->refills = PyList_New(0)) == NULL) return false;
  PyObject* refill = PyObject_CallMethod(dfpy_hooks, "list_contents", "(O)", container);
  const bool is_noted = refill != NULL && PyList_Append(self->refills, refill) == 0 &&
                        push(self, (pending){PyTuple_GET_ITEM(refill, 1), KIND_LIST, false});
  Py_XDECREF(refill);
  return is_noted;
}

static PyObject* snapshot_array_like(walker* self, PyObject* value, bool is_exclusive) {
  dfpy_walk* walk = self->walk;
  // Inside a snapshot, an exclusive value shares no memory. For a sender's value, the hook has to check that.
  PyObject* answer =
      PyObject_CallMethod(dfpy_hooks, "snapshot_array_like", "Oii", value,
                          is_exclusive || walk->purpose >= DFPY_TO_MEASURE, walk->purpose == DFPY_TO_SEND);
  if (answer == NULL) return NULL;
  PyObject* snapshot = Py_NewRef(PyTuple_GET_ITEM(answer, 0));
  const uint64_t size = PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(answer, 1));
  Py_DECREF(answer);
  walk->bytes += size;
  if (snapshot != value) dfrt_count_copy(walk->pool, NULL, size);
  const bool has_objects =
      PyArray_Check(snapshot) && PyDataType_REFCHK(PyArray_DESCR((PyArrayObject*)snapshot));
  if (has_objects && walk->purpose < DFPY_TO_MEASURE && !refill_later(self, snapshot)) Py_CLEAR(snapshot);
  return snapshot;
}

// Gives what stands for `value` in the snapshot. `is_given` if the walk may give up the reference to it.
static PyObject* visit(walker* self, PyObject* value, bool is_given) {
  if (self->copy_count > 0) {
    const copied* earlier = find_copy(self->copies, self->copies_size, value);
    if (earlier->original != NULL) return Py_NewRef(earlier->copy);
  }
  PyObject* snapshot;
  kind of = KIND_ARRAY_LIKE;
  bool is_exclusive = false;
  if (dfpy_is_plain_array(value)) {
    snapshot = dfpy_snapshot_array(self->walk, (PyArrayObject*)value, is_given);
  } else {
    if (!find_kind(value, &of)) return NULL;
    if (of == KIND_OTHER) return Py_NewRef(value);
    is_exclusive = is_given && is_only_owner(value, of);
    snapshot = of == KIND_ARRAY_LIKE                      ? snapshot_array_like(self, value, is_exclusive)
               : is_exclusive || is_tuple_of_atoms(value) ? Py_NewRef(value)
                                                          : copy_shallowly(value, of);
  }
  if (snapshot != NULL && ((snapshot != value && !remember_copy(self, value, snapshot)) ||
                           (of != KIND_ARRAY_LIKE && !push(self, (pending){snapshot, of, is_exclusive})))) {
    Py_CLEAR(snapshot);
  }
  return snapshot;
}

// Adds the child's size to the walk's bytes. True if it is an atom or an empty slot, and needs no visit.
static bool count_child(walker* self, PyObject* child) {
  self->walk->bytes += ITEM_BYTES;
  if (child == NULL) return true;
  if (!is_atom(child)) return false;
  self->walk->bytes += bytes_of_atom(child);
  return true;
}

static bool fill_slots(walker* self, PyObject** slots, Py_ssize_t count, bool is_exclusive) {
  for (PyObject** slot = slots; slot < slots + count; slot++) {
    if (count_child(self, *slot)) continue;
    PyObject* snapshot = visit(self, *slot, is_exclusive);
    if (snapshot == NULL) return false;
    Py_SETREF(*slot, snapshot);
  }
  return true;
}

// Leaves `has_any` true if a key, or a member of a set, is itself plain data that may need a copy.
static bool note_key(walker* self, PyObject* key, bool* has_any) {
  kind of = KIND_OTHER;
  if (!count_child(self, key) && !is_tuple_of_atoms(key) && !find_kind(key, &of)) return false;
  *has_any |= of != KIND_OTHER;
  return true;
}

static bool fill_dict(walker* self, PyObject* dict, bool is_exclusive) {
  PyObject *key, *child;
  bool has_plain_keys = false;
  // Most values are atoms, so the second pass covers only the stretch of the dict that has other values.
  Py_ssize_t first = 0, remaining = 0;
  uint64_t atom_bytes = 0;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &child);) {
    if (!note_key(self, key, &has_plain_keys)) return false;
    if (!is_atom(child)) {
      remaining++;
      continue;
    }
    atom_bytes += bytes_of_atom(child);
    if (remaining == 0) first = at;
  }
  if (has_plain_keys) return refill_later(self, dict);
  self->walk->bytes += atom_bytes + ITEM_BYTES * (uint64_t)PyDict_GET_SIZE(dict);
  for (Py_ssize_t at = first; remaining > 0 && PyDict_Next(dict, &at, &key, &child);) {
    if (is_atom(child)) continue;
    remaining--;
    PyObject* snapshot = visit(self, child, is_exclusive);
    const bool is_set = snapshot != NULL && (snapshot == child || PyDict_SetItem(dict, key, snapshot) == 0);
    Py_XDECREF(snapshot);
    if (!is_set) return false;
  }
  return true;
}

static bool fill_set(walker* self, PyObject* set) {
  PyObject* members = PySet_Type.tp_iter(set);
  bool is_sound = members != NULL, has_plain_keys = false;
  for (PyObject* member; is_sound && (member = PyIter_Next(members)) != NULL; Py_DECREF(member))
    is_sound = note_key(self, member, &has_plain_keys);
  Py_XDECREF(members);
  return is_sound && !PyErr_Occurred() && (!has_plain_keys || refill_later(self, set));
}

static bool fill_attributes(walker* self, PyObject* instance, bool is_exclusive) {
  EACH_SLOT(member, instance) {
    if (!fill_slots(self, slot_of(instance, member), 1, is_exclusive)) return false;
  }
  if (!has_dict(instance)) return true;
  PyObject* attributes = PyObject_GenericGetDict(instance, NULL);
  if (attributes == NULL) return false;
  // The instance keeps the dict alive, and our reference would make it look shared.
  Py_DECREF(attributes);
  PyObject* snapshot = visit(self, attributes, is_exclusive);
  const bool is_set = snapshot != NULL && (snapshot == attributes || set_dict(instance, snapshot) == 0);
  Py_XDECREF(snapshot);
  return is_set;
}

static bool fill_contents(walker* self, pending entry) {
  PyObject* container = entry.container;
  switch (entry.kind) {
    case KIND_TUPLE:
    case KIND_LIST:
      return Py_SIZE(container) == 0 ||
             fill_slots(self, PySequence_Fast_ITEMS(container), Py_SIZE(container), entry.is_exclusive);
    case KIND_OBJECTS:
      return fill_slots(self, PyArray_DATA((PyArrayObject*)container),
                        PyArray_SIZE((PyArrayObject*)container), entry.is_exclusive);
    case KIND_DICT:
      return fill_dict(self, container, entry.is_exclusive);
    case KIND_SET:
      return fill_set(self, container);
    case KIND_BYTEARRAY:
      self->walk->bytes += (uint64_t)PyByteArray_GET_SIZE(container);
      return true;
    default:
      return true;
  }
}

static bool refill(PyObject* refills) {
  PyObject* done = PyObject_CallMethod(dfpy_hooks, "refill", "(O)", refills);
  Py_XDECREF(done);
  return done != NULL;
}

static void finish(walker* self) {
  for (size_t index = 0; index < self->copies_size; index++) {
    Py_XDECREF(self->copies[index].original);
    Py_XDECREF(self->copies[index].copy);
  }
  if (self->copies_size > SMALL_COUNT) PyMem_Free(self->copies);
  if (self->stack != self->small_stack) PyMem_Free(self->stack);
  Py_XDECREF(self->refills);
}

PyObject* dfpy_snapshot(dfpy_walk* walk, PyObject* value, bool is_given) {
  if (is_atom(value)) return Py_NewRef(value);
  // Field by field, so that the two tables are not cleared for a value that needs neither.
  walker self;
  self.walk = walk;
  self.stack = self.small_stack;
  self.stack_size = SMALL_COUNT;
  self.stack_count = self.copy_count = self.copies_size = 0;
  self.copies = NULL;
  self.refills = NULL;

  PyObject* snapshot = visit(&self, value, is_given);
  while (self.stack_count > 0) {
    const pending entry = self.stack[--self.stack_count];
    if (snapshot != NULL &&
        !(fill_contents(&self, entry) && fill_attributes(&self, entry.container, entry.is_exclusive)))
      Py_CLEAR(snapshot);
    Py_DECREF(entry.container);
  }
  if (snapshot != NULL && self.refills != NULL && !refill(self.refills)) Py_CLEAR(snapshot);
  finish(&self);
  return snapshot;
}
