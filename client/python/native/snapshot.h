// Reads again all that a traced function can see, to tell whether it would do the same again.
// kcd/_tracing/reach.py writes the steps, and kcd/_native.py gives their meaning.

#pragma once

#include "client/python/native/python.h"

namespace kcd::python {

PyObject* Snapshot(PyObject* steps, PyObject* root);
PyObject* Distinct(PyObject* steps, PyObject* root);

}  // namespace kcd::python
