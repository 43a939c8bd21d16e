#include "client/python/native/snapshot.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "client/python/native/operands.h"

namespace kcd::python {
namespace {

// These are numbered as in kcd/_native.py.
enum class Access { kItem = 0, kAttribute = 1, kApply = 2, kCall = 3 };
enum class Check { kNothing = 0, kIs, kEquals, kType, kNew, kSeen, kLeaf, kLacks };
enum StepField { kSource = 0, kAccess = 1, kArgument = 2, kCheck = 3, kExpected = 4, kFields = 5 };

// A dead reference gives None.
bool RefersTo(PyObject* weak_reference, PyObject* object) {
  return object != Py_None && Ref(PyObject_CallNoArgs(weak_reference)).get() == object;
}

bool Lacks(PyObject* holder, PyObject* keys) {
  for (Py_ssize_t at = 0, count = PyTuple_Size(keys); at < count; ++at) {
    if (PySequence_Contains(holder, PyTuple_GetItem(keys, at)) != 0) return false;
  }
  return true;
}

Ref Fetch(PyObject* source, Access access, PyObject* argument) {
  switch (access) {
    case Access::kItem:
      return Ref(PyObject_GetItem(source, argument));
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
  bool TakeAll(PyObject* steps, PyObject* root) {
    const Py_ssize_t count = PyTuple_Size(steps);
    if (count < 0) return false;
    objects_.reserve(count + 1);
    objects_.push_back(Retain(root));
    for (Py_ssize_t at = 0; at < count; ++at) {
      if (!Take(PyTuple_GetItem(steps, at))) return Decline();
    }
    return true;
  }

  Ref Distinct() const {
    std::vector<Ref> items;
    std::ranges::transform(distinct_, std::back_inserter(items), Retain);
    return TupleOf(items);
  }

  Ref Finish() && {
    std::ranges::sort(distinct_);
    if (std::ranges::adjacent_find(distinct_) != distinct_.end()) return nullptr;
    Ref parts[] = {std::move(key_).Finish(), TupleOf(tensors_)};
    return parts[0] && parts[1] ? TupleOf(parts) : nullptr;
  }

 private:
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
        return RefersTo(expected, object);
      case Check::kEquals:
        return PyObject_RichCompareBool(object, expected, Py_EQ) == 1;
      case Check::kNew:
        distinct_.push_back(object);
        [[fallthrough]];
      case Check::kType:
        return RefersTo(expected, type);
      case Check::kSeen:
        return object == Earlier(expected);
      case Check::kLeaf:
        key_.AddIdentity(type);
        return AddLeaf(object, type, expected);
      case Check::kLacks:
        return Lacks(object, expected);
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
  Reading reading;
  return OrNone(reading.TakeAll(steps, root) ? std::move(reading).Finish() : nullptr);
}

PyObject* Distinct(PyObject* steps, PyObject* root) {
  Reading reading;
  return OrNone(reading.TakeAll(steps, root) ? reading.Distinct() : nullptr);
}

}  // namespace kcd::python
