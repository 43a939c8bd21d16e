// The extension module that kcd/_native.py loads and declares.

#include <array>
#include <utility>

#include "client/python/native/launch.h"
#include "client/python/native/operands.h"
#include "client/python/native/snapshot.h"

namespace kcd::python {
namespace {

// The package refuses a module with another number than its own.
constexpr int kInterface = 1;

template <class... Objects>
constexpr Py_ssize_t ArityOf(PyObject* (*)(Objects...)) {
  return sizeof...(Objects);
}

template <auto Function>
PyObject* Spread(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  constexpr Py_ssize_t kArity = ArityOf(Function);
  if (count != kArity) return PyErr_Format(PyExc_TypeError, "it takes %zd arguments", kArity);
  return [&]<size_t... At>(std::index_sequence<At...>) {
    return Function(arguments[At]...);
  }(std::make_index_sequence<kArity>());
}

template <auto Function>
PyMethodDef Method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Spread<Function>)),
          METH_FASTCALL, nullptr};
}

}  // namespace
}  // namespace kcd::python

PyMODINIT_FUNC PyInit_kcd_native() {
  using namespace kcd::python;  // NOLINT(google-build-using-namespace): the function must be
                                // global.
  static std::array methods = {Method<Register>("register"), Method<Prepare>("prepare"),
                               Method<Launch>("launch"),     Method<KeyOf>("key_of"),
                               Method<Run>("run"),           Method<Snapshot>("snapshot"),
                               Method<Distinct>("distinct"), PyMethodDef{}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kcd_native", nullptr, -1,
                                   methods.data()};
  Ref module(PyModule_Create(&definition));
  if (!module || PyModule_AddIntConstant(module.get(), "INTERFACE", kInterface) != 0) {
    return nullptr;
  }
  return module.release();
}
