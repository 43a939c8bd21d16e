// CPython's stable interface, and an owner for its references.
//
// Everything in this folder runs with the GIL held, but any call into Python may let another thread
// in. A function that returns null or false without an exception set has declined its arguments.

#pragma once

#include <pyconfig.h>

// A free-threaded Python has no stable interface. It turns the GIL on for this module.
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <memory>
#include <span>

namespace kcd::python {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

using Ref = std::unique_ptr<PyObject, Release>;

inline Ref Retain(PyObject* object) { return Ref(Py_XNewRef(object)); }

inline Ref CallMethod(PyObject* object, PyObject* name) {
  return Ref(PyObject_CallMethodObjArgs(object, name, nullptr));
}

// Drops the exception of an object that could not be read, but not one such as KeyboardInterrupt.
inline bool Decline() {
  if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
  return false;
}

// What a function of the module returns: None if it has declined, and null if it has failed.
inline PyObject* OrNone(Ref result) {
  return result || PyErr_Occurred() ? result.release() : Py_NewRef(Py_None);
}

// A new tuple that takes over the references.
inline Ref TupleOf(std::span<Ref> items) {
  Ref tuple(PyTuple_New(std::ssize(items)));
  for (Py_ssize_t at = 0; tuple && at < std::ssize(items); ++at) {
    PyTuple_SetItem(tuple.get(), at, items[at].release());
  }
  return tuple;
}

}  // namespace kcd::python
