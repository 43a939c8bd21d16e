#include "client/python/native/snapshot.h"

#include <algorithm>
#include <bit>

#include "client/python/native/operands.h"

namespace kcd::python {
namespace {

// These are numbered as in kcd/_native.py.
enum class Access { kItem = 0, kAttribute = 1, kApply = 2, kCall = 3 };
enum class Check { kNothing = 0, kIs = 1, kEquals = 2, kType = 3, kNew = 4, kSeen = 5, kLeaf = 6 };
enum StepField { kSource = 0, kAccess = 1, kArgument = 2, kCheck = 3, kExpected = 4, kFields = 5 };

Ref Item(PyObject* source, PyObject* index) {
  if (!PyDict_Check(source)) return Ref(PyObject_GetItem(source, index));
  PyObject* item = PyDict_GetItemWithError(source, index);
  return Retain(item || PyErr_Occurred() ? item : Py_NotImplemented);
}

Ref Fetch(PyObject* source, Access access, PyObject* argument) {
  switch (access) {
    case Access::kItem:
      return Item(source, argument);
    case Access::kAttribute:
      return Ref(PyObject_GetAttr(source, argument));
    case Access::kApply:
      return Ref(PyObject_CallFunctionObjArgs(argument, source, nullptr));
    case Access::kCall:
      return Ref(PyObject_CallNoArgs(argument));
  }
  return nullptr;
}

class Reading {
 public:
  Reading(PyObject* root, Py_ssize_t steps) {
    objects_.reserve(steps + 1);
    objects_.push_back(Retain(root));
  }

  bool Take(PyObject* step) {
    if (PyTuple_Size(step) != kFields) return false;
    const auto field = [step](StepField at) { return PyTuple_GetItem(step, at); };
    PyObject* source = Earlier(field(kSource));
    if (!source) return false;
    Ref object =
        Fetch(source, static_cast<Access>(PyLong_AsLong(field(kAccess))), field(kArgument));
    if (!object) return false;
    objects_.push_back(std::move(object));
    return Passes(objects_.back().get(), static_cast<Check>(PyLong_AsLong(field(kCheck))),
                  field(kExpected));
  }

  Ref Finish() && {
    std::ranges::sort(distinct_);
    if (std::ranges::adjacent_find(distinct_) != distinct_.end()) return nullptr;
    Ref parts[] = {std::move(key_).Finish(), TupleOf(tensors_)};
    return parts[0] && parts[1] ? TupleOf(parts) : nullptr;
  }

 private:
  PyObject* Earlier(PyObject* number) const {
    const size_t at = PyLong_AsSize_t(number);
    return at < objects_.size() ? objects_[at].get() : nullptr;
  }

  bool Passes(PyObject* object, Check check, PyObject* expected) {
    auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    switch (check) {
      case Check::kNothing:
        return true;
      case Check::kIs:
        return object == expected;
      case Check::kEquals:
        return PyObject_RichCompareBool(object, expected, Py_EQ) == 1;
      case Check::kNew:
        distinct_.push_back(object);
        [[fallthrough]];
      case Check::kType:
        return type == expected;
      case Check::kSeen:
        return object == Earlier(expected);
      case Check::kLeaf:
        key_.AddIdentity(type);
        return AddLeaf(object, type, expected);
    }
    return false;
  }

  bool AddLeaf(PyObject* object, PyObject* type, PyObject* hashable_types) {
    if (object == Py_None || PyBool_Check(object)) {
      key_.AddIdentity(object);
    } else if (PyFloat_CheckExact(object)) {
      // By its bits, since -0.0 equals 0.0 and NaN equals nothing.
      key_.Add(std::bit_cast<int64_t>(PyFloat_AsDouble(object)));
    } else if (PyLong_CheckExact(object)) {
      key_.Add(PyLong_AsLongLong(object));
      return !PyErr_Occurred();
    } else if (IsTorchTensor(object)) {
      distinct_.push_back(object);
      tensors_.push_back(Retain(object));
      return DescribeTorchTensor(object, key_);
    } else if (PySet_Contains(hashable_types, type) == 1) {
      key_.AddHashable(Retain(object));
    } else {
      return false;
    }
    return true;
  }

  // The root, and then what each step fetched.
  std::vector<Ref> objects_;
  std::vector<PyObject*> distinct_;
  std::vector<Ref> tensors_;
  Key key_;
};

}  // namespace

PyObject* Snapshot(PyObject* steps, PyObject* root) {
  const Py_ssize_t count = PyTuple_Size(steps);
  if (count < 0) return nullptr;
  Reading reading(root, count);
  for (Py_ssize_t at = 0; at < count; ++at) {
    if (!reading.Take(PyTuple_GetItem(steps, at))) {
      Decline();
      return ErrorOrNone();
    }
  }
  Ref found = std::move(reading).Finish();
  return found ? found.release() : ErrorOrNone();
}

}  // namespace kcd::python
