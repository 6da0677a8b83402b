// C functions that forward to Python callables and, unlike ctypes callbacks, let an exception through.
//
// Every function of CuPy's that is replaced takes at most eleven integers or pointers, which the calling
// conventions of x86-64 and AArch64 Linux pass a word each. So one shape serves them all, and the Python
// side ignores the words beyond a function's real arguments.
#include <utility>

#include "fault.h"

// From Python's stable ABI, so that the build needs no Python headers.
struct PyObject;
extern "C" {
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* PyLong_FromLong(long);
int Py_IsInitialized();
long long PyLong_AsLongLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
}

namespace emulator {
namespace {

constexpr int kSlots = 72;
PyObject* callables[kSlots];
int used_slots;

// On an exception each returns the value that makes Cython look for one: -1 for int, otherwise 0.
template <class Result, int kSlot>
Result trampoline(s64 a, s64 b, s64 c, s64 d, s64 e, s64 f, s64 g, s64 h, s64 i, s64 j, s64 k) {
  // CuPy still frees things while Python is taking the emulator's modules apart. Those calls do nothing.
  PyObject* object = Py_IsInitialized() ? PyObject_CallFunction(callables[kSlot], "LLLLLLLLLLL", a, b, c, d,
                                                                e, f, g, h, i, j, k)
                                        : PyLong_FromLong(0);
  if constexpr (std::is_pointer_v<Result>) {
    return object;
  } else {
    if (!object) return std::is_same_v<Result, s32> ? -1 : 0;
    Result value =
        std::is_same_v<Result, f32> ? Result(PyFloat_AsDouble(object)) : Result(PyLong_AsLongLong(object));
    Py_DecRef(object);
    return value;
  }
}

template <class Result, int... kSlot>
void* pick(int slot, std::integer_sequence<int, kSlot...>) {
  void* table[] = {reinterpret_cast<void*>(trampoline<Result, kSlot>)...};
  return table[slot];
}

}  // namespace

// `result` is the struct module's letter for what the function returns: i, q, f, or P for an object.
EXPORT void* emulator_trampoline(PyObject* callable, char result) {
  if (used_slots == kSlots) return nullptr;
  int slot = used_slots++;
  Py_IncRef(callables[slot] = callable);
  auto slots = std::make_integer_sequence<int, kSlots>{};
  switch (result) {
    case 'i': return pick<s32>(slot, slots);
    case 'q': return pick<s64>(slot, slots);
    case 'f': return pick<f32>(slot, slots);
    default: return pick<PyObject*>(slot, slots);
  }
}

}  // namespace emulator
