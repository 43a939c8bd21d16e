// Reads the tensors and numbers that Python passes to a kernel.

#pragma once

#include <cstdint>

#include "client/python/native/key.h"

namespace kcd::python {

// register(type, reader): lets calls on exactly this type be remembered. For PyTorch's types the
// reader is the capsule of DLPack's C exchange API. For others it is a function that gives a
// tensor's address, and a hashable layout that holds all else that a binding depends on.
PyObject* Register(PyObject* type, PyObject* reader);

// Adds to the key all about an operand that a binding depends on, and gives a tensor's address. It
// declines an unknown type, and a tensor whose elements are not what its address leads to.
bool ReadOperand(PyObject* operand, Key& key, uint64_t& address);

// Whether the object's type is one of PyTorch's that have been registered.
bool IsTorchTensor(PyObject* object);

// Adds all about such a tensor that a trace can depend on.
bool DescribeTorchTensor(PyObject* tensor, Key& key);

}  // namespace kcd::python
