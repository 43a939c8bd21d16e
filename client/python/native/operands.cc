#include "client/python/native/operands.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

namespace kcd::python {
namespace {

// DLPack 1's DLTensor and DLPackExchangeAPI. Distributions' headers are older than the second.
struct DlTensor {
  uint64_t data;
  // The kind and the ordinal.
  std::array<int32_t, 2> device;
  int32_t rank;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* sizes;
  const int64_t* strides;
  uint64_t byte_offset;
};

using ViewTensor = int (*)(void* object, DlTensor* view);

struct DlExchange {
  uint32_t major;
  uint32_t minor;
  const DlExchange* earlier_version;
  void* allocate;
  void* export_owned;
  void* import_owned;
  ViewTensor view;
};

// One of `view` and `function` is set. The references are never released.
struct Reader {
  PyTypeObject* type;
  ViewTensor view;
  PyObject* function;
};

// An operand that is aligned otherwise gets a binding of its own, so that one odd view does not
// leave aligned tensors on a slower variant.
constexpr uint64_t kAlignment = 16;

std::vector<Reader>& Readers() {
  static auto* const readers = new std::vector<Reader>;
  return *readers;
}

std::optional<Reader> ReaderOf(PyTypeObject* type) {
  const auto found = std::ranges::find(Readers(), type, &Reader::type);
  return found == Readers().end() ? std::nullopt : std::optional(*found);
}

struct Placement {
  uint64_t address;
  int64_t element_bytes;
  // How many elements lie from the first to the last.
  int64_t extent;
};

std::optional<Placement> AddLayout(ViewTensor view, PyObject* tensor, Key& key) {
  DlTensor seen{};
  if (view(tensor, &seen) != 0 || (seen.rank > 0 && !seen.strides)) return std::nullopt;
  const std::span sizes(seen.sizes, seen.rank);
  const std::span strides(seen.strides, seen.rank);
  key.Add(std::bit_cast<int64_t>(seen.device));
  key.Add(int64_t{seen.rank} << 32 | int64_t{seen.lanes} << 16 | seen.bits << 8 | seen.code);
  key.Add(sizes);
  key.Add(strides);
  Placement placement{seen.data + seen.byte_offset, seen.bits / 8, 0};
  if (std::ranges::count(sizes, 0) == 0) {
    placement.extent = 1;
    for (int dim = 0; dim < seen.rank; ++dim) placement.extent += (sizes[dim] - 1) * strides[dim];
  }
  return placement;
}

// Gives -1 on failure.
int64_t CallForCount(PyObject* object, PyObject* method) {
  const Ref count = CallMethod(object, method);
  return count ? PyLong_AsLongLong(count.get()) : -1;
}

// DLPack shows neither a lazy negation, nor a storage that was freed, shrunk or never there.
bool HoldsItsElements(PyObject* tensor, const Placement& placement) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* const storage_offset = PyUnicode_InternFromString("storage_offset");
  static PyObject* const untyped_storage = PyUnicode_InternFromString("untyped_storage");
  static PyObject* const nbytes = PyUnicode_InternFromString("nbytes");

  if (CallMethod(tensor, is_neg).get() != Py_False) return false;
  if (placement.extent == 0) return true;
  const int64_t offset = CallForCount(tensor, storage_offset);
  if (offset < 0 || placement.address <= static_cast<uint64_t>(offset * placement.element_bytes)) {
    return false;
  }
  const Ref storage = CallMethod(tensor, untyped_storage);
  return storage && CallForCount(storage.get(), nbytes) >=
                        (offset + placement.extent) * placement.element_bytes;
}

bool ReadWith(PyObject* function, PyObject* tensor, Key& key, uint64_t& address) {
  const Ref read(PyObject_CallFunctionObjArgs(function, tensor, nullptr));
  unsigned long long first = 0;
  PyObject* layout = nullptr;
  if (!read || !PyArg_ParseTuple(read.get(), "KO", &first, &layout)) return false;
  address = first;
  key.AddHashable(Retain(layout));
  return true;
}

}  // namespace

PyObject* Register(PyObject* type, PyObject* reader) {
  if (!PyType_Check(type)) return PyErr_Format(PyExc_TypeError, "%R is not a type", type);
  Reader made{.type = reinterpret_cast<PyTypeObject*>(type)};
  if (ReaderOf(made.type)) return Py_NewRef(Py_None);
  if (PyCapsule_CheckExact(reader)) {
    const auto* exchange =
        static_cast<const DlExchange*>(PyCapsule_GetPointer(reader, "dlpack_exchange_api"));
    while (exchange && exchange->major != 1) exchange = exchange->earlier_version;
    if (!exchange || !exchange->view) return OrNone(nullptr);
    made.view = exchange->view;
  } else {
    made.function = Py_NewRef(reader);
  }
  Py_INCREF(type);
  Readers().push_back(made);
  return Py_NewRef(Py_None);
}

bool ReadOperand(PyObject* operand, Key& key, uint64_t& address) {
  key.AddIdentity(Py_TYPE(operand));
  if (PyFloat_CheckExact(operand) || PyLong_CheckExact(operand) || PyBool_Check(operand)) {
    return true;
  }
  const std::optional<Reader> reader = ReaderOf(Py_TYPE(operand));
  if (!reader) return false;
  if (reader->view) {
    const std::optional<Placement> placement = AddLayout(reader->view, operand, key);
    if (!placement || !HoldsItsElements(operand, *placement)) return Decline();
    address = placement->address;
  } else if (!ReadWith(reader->function, operand, key, address)) {
    return Decline();
  }
  key.Add(static_cast<int64_t>(address % kAlignment));
  return true;
}

bool IsTorchTensor(PyObject* object) {
  const std::optional<Reader> reader = ReaderOf(Py_TYPE(object));
  return reader && reader->view;
}

bool DescribeTorchTensor(PyObject* tensor, Key& key) {
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  if (!AddLayout(ReaderOf(Py_TYPE(tensor))->view, tensor, key)) return Decline();
  const Ref wanted(PyObject_GetAttr(tensor, requires_grad));
  if (!wanted) return Decline();
  key.Add(wanted.get() == Py_True);
  return true;
}

}  // namespace kcd::python
