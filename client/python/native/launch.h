// Allocates a bound kernel's outputs and launches it. Every launch from Python comes through here.
// kcd/_native.py declares these functions, and gives their arguments' meaning.

#pragma once

#include "client/python/native/python.h"

namespace kcd::python {

PyObject* Prepare(PyObject* bound);
PyObject* Launch(PyObject* prepared, PyObject* operands, PyObject* addresses);
PyObject* KeyOf(PyObject* operands);
PyObject* Run(PyObject* calls, PyObject* operands);

}  // namespace kcd::python
