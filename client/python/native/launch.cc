#include "client/python/native/launch.h"

#include <kcd/kcd.h>

#include <bit>
#include <cmath>

#include "client/python/native/operands.h"

namespace kcd::python {
namespace {

constexpr const char* kCapsuleName = "kcd.Launch";

// One of a binding's operands, as kcd._native.Slot describes it.
struct Slot {
  kcd_kind kind;
  // Its place among the caller's operands, or -1.
  Py_ssize_t position;
  // Makes it anew for each launch, if set.
  Ref allocator;
  // What it is otherwise.
  kcd_value constant;
  bool written;
};

// A kcd._native.Bound, read once.
struct Prepared {
  // Owns the binding.
  Ref bound;
  decltype(&kcd_launch) launch;
  const kcd_binding* binding;
  std::vector<Slot> slots;
  Ref workspace;
  Ref stream;
  Ref mark_changed;
  Ref fail;
};

// Null for None, as for a failure.
Ref Field(PyObject* object, const char* name) {
  if (PyErr_Occurred()) return nullptr;
  Ref field(PyObject_GetAttrString(object, name));
  return field.get() == Py_None ? nullptr : std::move(field);
}

int64_t IntegerField(PyObject* object, const char* name, int64_t absent = 0) {
  const Ref field = Field(object, name);
  return field ? PyLong_AsLongLong(field.get()) : absent;
}

// An integer scalar may be given as 3.0.
Ref AsInteger(PyObject* number) {
  if (!PyFloat_Check(number)) return Retain(number);
  const double real = PyFloat_AsDouble(number);
  return std::isfinite(real) && real == std::trunc(real) ? Ref(PyLong_FromDouble(real))
                                                         : Retain(number);
}

bool ReadValue(PyObject* number, kcd_kind kind, kcd_value& value) {
  switch (kind) {
    case KCD_TENSOR:
      value.address = PyLong_AsVoidPtr(number);
      break;
    case KCD_INTEGER:
      value.integer = PyLong_AsLongLong(AsInteger(number).get());
      break;
    case KCD_REAL:
      value.real = PyFloat_AsDouble(number);
      break;
  }
  return !PyErr_Occurred();
}

Slot ReadSlot(PyObject* given) {
  Slot slot{.kind = static_cast<kcd_kind>(IntegerField(given, "kind")),
            .position = IntegerField(given, "position", -1),
            .allocator = Field(given, "allocator"),
            .written = IntegerField(given, "written") != 0};
  if (const Ref constant = Field(given, "constant")) {
    ReadValue(constant.get(), slot.kind, slot.constant);
  }
  return slot;
}

// Gives the new tensor.
Ref Allocate(PyObject* allocator, kcd_value& value) {
  const Ref made(PyObject_CallNoArgs(allocator));
  PyObject* address = made ? PyTuple_GetItem(made.get(), 1) : nullptr;
  if (!address || !ReadValue(address, KCD_TENSOR, value)) return nullptr;
  return Retain(PyTuple_GetItem(made.get(), 0));
}

// `addresses` has an entry for each of the tuple `operands`. Gives a tuple of the outputs, or
// declines if the binding does not serve these addresses or numbers.
Ref LaunchPrepared(PyObject* capsule, PyObject* operands, std::span<const uint64_t> addresses) {
  const auto* prepared = static_cast<const Prepared*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  if (!prepared) return nullptr;
  std::vector<kcd_value> values;
  std::vector<Ref> outputs;
  std::vector<Ref> scratch;
  values.reserve(prepared->slots.size());
  for (const Slot& slot : prepared->slots) {
    kcd_value& value = values.emplace_back(slot.constant);
    if (slot.allocator) {
      Ref tensor = Allocate(slot.allocator.get(), value);
      if (!tensor) return nullptr;
      (slot.written ? outputs : scratch).push_back(std::move(tensor));
    } else if (slot.position >= 0) {
      PyObject* operand = PyTuple_GetItem(operands, slot.position);
      if (!operand) return nullptr;
      if (slot.kind == KCD_TENSOR) {
        value.address = std::bit_cast<void*>(addresses[slot.position]);
      } else if (!ReadValue(operand, slot.kind, value)) {
        Decline();
        return nullptr;
      }
      if (!slot.written) continue;
      if (!Ref(PyObject_CallFunctionObjArgs(prepared->mark_changed.get(), operand, nullptr))) {
        return nullptr;
      }
      outputs.push_back(Retain(operand));
    }
  }

  // An allocator reuses the workspace only for work that comes later on this stream.
  kcd_value workspace{};
  if (prepared->workspace &&
      !scratch.emplace_back(Allocate(prepared->workspace.get(), workspace))) {
    return nullptr;
  }
  kcd_value stream{};
  const Ref handle(PyObject_CallNoArgs(prepared->stream.get()));
  if (!handle || !ReadValue(handle.get(), KCD_TENSOR, stream)) return nullptr;

  // A host kernel runs to its end here, and a GPU's waits if its queue is full.
  PyThreadState* const thread = PyEval_SaveThread();
  kcd_error* const error =
      prepared->launch(prepared->binding, values.data(), workspace.address, stream.address);
  PyEval_RestoreThread(thread);
  if (!error) return TupleOf(outputs);
  const Ref ignored(PyObject_CallFunction(prepared->fail.get(), "N", PyLong_FromVoidPtr(error)));
  return nullptr;
}

Ref ReadOperands(PyObject* operands, std::vector<uint64_t>& addresses) {
  const Py_ssize_t count = PyTuple_Size(operands);
  if (count < 0) return nullptr;
  addresses.resize(count);
  Key key;
  for (Py_ssize_t at = 0; at < count; ++at) {
    if (!ReadOperand(PyTuple_GetItem(operands, at), key, addresses[at])) return nullptr;
  }
  return std::move(key).Finish();
}

}  // namespace

PyObject* Prepare(PyObject* bound) {
  auto prepared = std::make_unique<Prepared>(
      Prepared{.bound = Retain(bound),
               .launch = std::bit_cast<decltype(&kcd_launch)>(IntegerField(bound, "launch")),
               .binding = std::bit_cast<const kcd_binding*>(IntegerField(bound, "binding")),
               .workspace = Field(bound, "workspace"),
               .stream = Field(bound, "stream"),
               .mark_changed = Field(bound, "mark_changed"),
               .fail = Field(bound, "fail")});
  const Ref slots = Field(bound, "slots");
  for (Py_ssize_t at = 0; slots && at < PyTuple_Size(slots.get()); ++at) {
    prepared->slots.push_back(ReadSlot(PyTuple_GetItem(slots.get(), at)));
  }
  if (PyErr_Occurred()) return nullptr;
  return PyCapsule_New(prepared.release(), kCapsuleName, [](PyObject* capsule) {
    delete static_cast<Prepared*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  });
}

PyObject* Launch(PyObject* prepared, PyObject* operands, PyObject* addresses) {
  std::vector<uint64_t> read;
  for (Py_ssize_t at = 0; !PyErr_Occurred() && at < PyTuple_Size(operands); ++at) {
    PyObject* address = PyTuple_GetItem(addresses, at);
    if (address) read.push_back(PyLong_AsUnsignedLongLong(address));
  }
  return PyErr_Occurred() ? nullptr : OrNone(LaunchPrepared(prepared, operands, read));
}

PyObject* KeyOf(PyObject* operands) {
  std::vector<uint64_t> addresses;
  return OrNone(ReadOperands(operands, addresses));
}

PyObject* Run(PyObject* calls, PyObject* operands) {
  std::vector<uint64_t> addresses;
  const Ref key = ReadOperands(operands, addresses);
  // Another thread may empty the dict during the launch.
  const Ref prepared = Retain(key ? PyDict_GetItemWithError(calls, key.get()) : nullptr);
  return OrNone(prepared ? LaunchPrepared(prepared.get(), operands, addresses) : nullptr);
}

}  // namespace kcd::python
