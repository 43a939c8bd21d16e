// What the files that implement the C API share: its handles, and how its arguments are read.

#pragma once

#include <algorithm>
#include <cstring>
#include <exception>

#include "base/version.h"
#include "client/cpp/client.h"
#include "client/cpp/common/fork_gate.h"
#include "client/cpp/common/message.h"
#include "kcd/kcd.h"

struct kcd_error {
  int32_t code;
  std::string message;
};

struct kcd_client {
  kcd::client::Client client;
  // In each handle, the recorder is null unless it watches launches.
  std::shared_ptr<kcd::client::repro::Recorder> recorder;
};

struct kcd_kernel {
  kcd::client::Kernel& kernel() const { return tuned->kernel(); }

  std::unique_ptr<kcd::client::TunedKernel> tuned;
  std::shared_ptr<kcd::client::repro::Recorder> recorder;
};

struct kcd_binding {
  std::shared_ptr<const kcd::client::Binding> binding;
  std::vector<kcd::client::Word> words;
  std::shared_ptr<kcd::client::repro::Recorder> recorder;
};

namespace kcd::client {

// The size of each struct when it was first published. These never change.
template <class T>
inline constexpr size_t kFirstSize = 0;
template <>
inline constexpr size_t kFirstSize<kcd_client_options> = 24;
template <>
inline constexpr size_t kFirstSize<kcd_hooks> = 32;
template <>
inline constexpr size_t kFirstSize<kcd_operand> = 64;

// Runs `body`, which returns a status, and lets no exception into C. It is not noexcept, since a
// hook may end its thread by unwinding, as Python does at exit.
template <class Body>
kcd_error* Guarded(const Body& body) {
  try {
    const InsideForkGate inside;
    const absl::Status status = body();
    if (status.ok()) return nullptr;
    return new kcd_error{static_cast<int32_t>(status.code()), PrintableLines(Message(status))};
  } catch (const std::exception& exception) {
    return new kcd_error{KCD_INTERNAL, PrintableLines(exception.what())};
  }
}

template <class Handle>
void Free(Handle* handle) {
  const InsideForkGate inside;
  delete handle;
}

inline absl::Status NotNull(const char* function, std::initializer_list<const void*> pointers) {
  if (std::ranges::count(pointers, nullptr) == 0) return absl::OkStatus();
  return InvalidArgument("{} was passed a null pointer", function);
}

template <class T>
absl::Status CheckSize(size_t size) {
  constexpr size_t kLargest = 4096;
  if (size >= kFirstSize<T> && size <= kLargest) return absl::OkStatus();
  return InvalidArgument("a struct's `size` is {}; set it to the struct's sizeof", size);
}

// Reads a struct from a caller that may have been built with an older or a newer header.
template <class T>
absl::StatusOr<T> ReadStruct(const T* given) {
  T known{};
  if (!given) return known;
  KCD_RETURN_IF_ERROR(CheckSize<T>(given->size));
  const std::string_view bytes(reinterpret_cast<const char*>(given), given->size);
  if (bytes.find_first_not_of('\0', sizeof known) != std::string_view::npos) {
    return FailedPrecondition("a struct sets a member that libkcd {} lacks; upgrade kcd", kVersion);
  }
  std::memcpy(&known, given, std::min(bytes.size(), sizeof known));
  return known;
}

absl::StatusOr<Hooks> ReadHooks(const kcd_hooks* given);
absl::StatusOr<Operands> ReadOperands(const v1::LaunchPlan& plan, const kcd_operand* given,
                                      size_t count);

}  // namespace kcd::client
