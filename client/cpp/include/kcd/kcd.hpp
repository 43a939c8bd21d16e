// kcd for C++17 and later: a header-only layer over kcd/kcd.h, which has the contracts.
//
//   kcd::Kernel kernel = kcd::Client().Compile(request_json);
//   kernel.Call({kcd::Tensor("x", "float32", x, {rows, columns}),
//                kcd::Tensor("out", "float32", out, {rows, columns})}, stream);
//
// Failures are thrown as kcd::Error. Copies of a client or a kernel share it.

#ifndef KCD_KCD_HPP_
#define KCD_KCD_HPP_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "kcd/bundle.h"
#include "kcd/kcd.h"

namespace kcd {
inline namespace api_v1 {

class Error : public std::runtime_error {
 public:
  Error(int32_t code, const std::string& message) : std::runtime_error(message), code_(code) {}

  // One of enum kcd_code.
  int32_t code() const { return code_; }

 private:
  int32_t code_;
};

namespace detail {

inline void Must(kcd_error* error) {
  if (!error) return;
  const std::unique_ptr<kcd_error, void (*)(kcd_error*)> owner(error, kcd_error_free);
  throw Error(kcd_error_code(error), kcd_error_message(error));
}

}  // namespace detail

// A tensor or a scalar. Make one with Tensor or Scalar.
struct Operand {
  std::string name;
  kcd_kind kind = KCD_TENSOR;
  kcd_value value = {};
  std::string dtype;
  std::vector<int64_t> sizes;
  // Empty means contiguous.
  std::vector<int64_t> strides;
  // Set in what a binding reports.
  bool written = false;
};

inline Operand Tensor(std::string name, std::string dtype, const void* address,
                      std::vector<int64_t> sizes, std::vector<int64_t> strides = {}) {
  Operand operand;
  operand.name = std::move(name);
  operand.value.address = const_cast<void*>(address);
  operand.dtype = std::move(dtype);
  operand.sizes = std::move(sizes);
  operand.strides = std::move(strides);
  return operand;
}

template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
Operand Scalar(std::string name, Number number) {
  Operand operand;
  operand.name = std::move(name);
  if constexpr (std::is_integral_v<Number>) {
    operand.kind = KCD_INTEGER;
    operand.value.integer = static_cast<int64_t>(number);
  } else {
    operand.kind = KCD_REAL;
    operand.value.real = static_cast<double>(number);
  }
  return operand;
}

// A kernel made ready for one set of shapes, with the addresses and numbers of its next launch.
// One thread at a time may change it; give each thread a copy.
class Binding {
 public:
  // All of the kernel's operands, in its order, as they were bound. An output that was left out has
  // a null address and the layout to allocate.
  std::vector<Operand> operands() const {
    std::vector<Operand> operands;
    operands.reserve(values_.size());
    for (size_t i = 0; i < values_.size(); ++i) {
      const kcd_operand c = Describe(i);
      operands.push_back({c.name,
                          static_cast<kcd_kind>(c.kind),
                          c.value,
                          c.dtype,
                          {c.sizes, c.sizes + c.rank},
                          {c.strides, c.strides + c.rank},
                          c.written != 0});
    }
    return operands;
  }

  size_t workspace_bytes() const { return kcd_binding_workspace_bytes(handle_.get()); }

  // The value that the next launch uses. Set the member that suits the operand's kind.
  kcd_value& operator[](std::string_view name) {
    for (size_t i = 0; i < values_.size(); ++i) {
      if (names_[i] == name) return values_[i];
    }
    throw Error(KCD_INVALID_ARGUMENT, "the kernel has no operand `" + std::string(name) + "`");
  }

  void Launch(void* stream = nullptr, void* workspace = nullptr) const {
    detail::Must(kcd_launch(handle_.get(), values_.data(), workspace, stream));
  }

 private:
  friend class Kernel;

  explicit Binding(kcd_binding* handle) : handle_(handle, kcd_binding_free) {
    for (size_t i = 0; i < kcd_binding_operand_count(handle); ++i) {
      const kcd_operand operand = Describe(i);
      names_.emplace_back(operand.name);
      values_.push_back(operand.value);
    }
  }

  kcd_operand Describe(size_t index) const {
    kcd_operand operand = {};
    operand.size = sizeof operand;
    detail::Must(kcd_binding_operand(handle_.get(), index, &operand));
    return operand;
  }

  std::shared_ptr<kcd_binding> handle_;
  std::vector<std::string_view> names_;
  std::vector<kcd_value> values_;
};

class Kernel {
 public:
  // Gives device memory for an output that was left out, in the layout that the operand has.
  using Allocator = std::function<void*(const Operand& output)>;

  std::string_view artifact() const {
    size_t size = 0;
    const void* data = kcd_kernel_artifact(handle_.get(), &size);
    return {static_cast<const char*>(data), size};
  }

  Binding Bind(const std::vector<Operand>& operands, int device = -1,
               const kcd_hooks* hooks = nullptr) const {
    std::vector<kcd_operand> c;
    c.reserve(operands.size());
    for (const Operand& operand : operands) {
      if (!operand.strides.empty() && operand.strides.size() != operand.sizes.size()) {
        throw Error(KCD_INVALID_ARGUMENT,
                    "tensor `" + operand.name + "` needs one stride for each size, or none");
      }
      c.push_back({sizeof(kcd_operand), operand.name.c_str(), operand.kind, 0, operand.value,
                   operand.dtype.c_str(), operand.sizes.size(), operand.sizes.data(),
                   operand.strides.empty() ? nullptr : operand.strides.data()});
    }
    kcd_binding* binding = nullptr;
    detail::Must(kcd_bind(handle_.get(), device, c.data(), c.size(), hooks, &binding));
    return Binding(binding);
  }

  // Binds and launches on the current device. Without an allocator, pass every output.
  void Call(const std::vector<Operand>& operands, void* stream = nullptr,
            const Allocator& allocate = nullptr) const {
    Binding binding = Bind(operands);
    if (allocate) {
      for (const Operand& operand : binding.operands()) {
        bool passed = false;
        for (const Operand& given : operands) passed = passed || given.name == operand.name;
        if (operand.written && !passed) binding[operand.name].address = allocate(operand);
      }
    }
    binding.Launch(stream);
  }

 private:
  friend class Client;

  explicit Kernel(kcd_kernel* handle) : handle_(handle, kcd_kernel_free) {}

  std::shared_ptr<kcd_kernel> handle_;
};

class Client {
 public:
  // See kcd_client_options.
  explicit Client(const char* address = nullptr) {
    kcd_client_options options = {};
    options.size = sizeof options;
    options.address = address;
    kcd_client* client = nullptr;
    detail::Must(kcd_client_create(&options, &client));
    handle_.reset(client, kcd_client_free);
  }

  // `request` is JSON, or protobuf's text format.
  Kernel Compile(std::string_view request, const kcd_hooks* hooks = nullptr) const {
    kcd_kernel* kernel = nullptr;
    detail::Must(kcd_compile(handle_.get(), request.data(), request.size(), hooks, &kernel));
    return Kernel(kernel);
  }

  // `artifact` is the contents of an artifact file.
  Kernel Load(std::string_view artifact) const {
    kcd_kernel* kernel = nullptr;
    detail::Must(kcd_load(handle_.get(), artifact.data(), artifact.size(), &kernel));
    return Kernel(kernel);
  }

 private:
  std::shared_ptr<kcd_client> handle_;
};

// See kcd_check.
inline void Check() { detail::Must(kcd_check()); }

// See kcd_save_artifacts. Returns the number of artifacts.
inline size_t SaveArtifacts(const std::string& path, const kcd_hooks* hooks = nullptr) {
  size_t artifacts = 0;
  detail::Must(kcd_save_artifacts(path.c_str(), hooks, &artifacts));
  return artifacts;
}

// See kcd_load_artifacts_options.
struct LoadArtifactsOptions {
  bool only = false;
  bool trust_host_code = false;
};

// See kcd_load_artifacts. Returns the number of artifacts.
inline size_t LoadArtifacts(const std::string& path, const LoadArtifactsOptions& options = {}) {
  kcd_load_artifacts_options c = {};
  c.size = sizeof c;
  c.only = options.only;
  c.trust_host_code = options.trust_host_code;
  size_t artifacts = 0;
  detail::Must(kcd_load_artifacts(path.c_str(), &c, &artifacts));
  return artifacts;
}

}  // namespace api_v1
}  // namespace kcd

#endif  // KCD_KCD_HPP_
