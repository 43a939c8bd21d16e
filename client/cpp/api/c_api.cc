#include "client/cpp/api/c_api.h"

#include <bit>

#include "proto/support/request_file.h"

namespace kcd::client {

static_assert(sizeof(kcd_value) == sizeof(Word));
static_assert(KCD_BIND_AGAIN == static_cast<int>(absl::StatusCode::kAborted));
static_assert(KCD_FAULT == static_cast<int>(absl::StatusCode::kOutOfRange));

absl::StatusOr<Hooks> ReadHooks(const kcd_hooks* given) {
  KCD_ASSIGN_OR_RETURN(const kcd_hooks c, ReadStruct(given));
  Hooks hooks;
  // A hook may fork, or wait for a lock that a forking thread holds, such as Python's.
  if (c.interrupted) {
    hooks.interrupted = [c] { return AllowingForks([&] { return c.interrupted(c.user); }) != 0; };
  }
  if (c.warn) {
    hooks.warn = [c](const std::string& message) {
      const std::string printable = PrintableLines(message);
      AllowingForks([&] { c.warn(c.user, printable.c_str()); });
    };
  }
  return hooks;
}

absl::StatusOr<Operands> ReadOperands(const v1::LaunchPlan& plan, const kcd_operand* given,
                                      size_t count) {
  std::vector<TensorArgument> tensors;
  std::vector<ScalarArgument> scalars;
  tensors.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    KCD_RETURN_IF_ERROR(NotNull("kcd_bind", {given}));
    KCD_ASSIGN_OR_RETURN(const kcd_operand operand, ReadStruct(given));
    given =
        reinterpret_cast<const kcd_operand*>(reinterpret_cast<const char*>(given) + given->size);
    if (!operand.name) return InvalidArgument("operand {} has no name", i);
    if (operand.kind == KCD_INTEGER) {
      scalars.push_back({operand.name, operand.value.integer});
    } else if (operand.kind == KCD_REAL) {
      scalars.push_back({operand.name, operand.value.real});
    } else if (operand.kind != KCD_TENSOR) {
      return InvalidArgument("operand {} has the unknown kind {}", i, operand.kind);
    } else if (!operand.dtype || (operand.rank > 0 && !operand.sizes)) {
      return InvalidArgument("operand {} is a tensor, so it needs a dtype and sizes", i);
    } else {
      tensors.push_back({operand.name,
                         operand.dtype,
                         std::bit_cast<uint64_t>(operand.value),
                         {operand.sizes, operand.rank},
                         {operand.strides, operand.strides ? operand.rank : 0}});
    }
  }
  return MatchOperands(plan, tensors, scalars);
}

namespace {

kcd_operand DescribeOperand(const kcd_binding& binding, int index) {
  const BoundPlan& bound = binding.binding->bound();
  kcd_operand operand{.value = std::bit_cast<kcd_value>(binding.words[index])};
  if (const int scalar_index = index - bound.plan->tensors_size(); scalar_index >= 0) {
    const v1::ScalarOperand& scalar = bound.plan->scalars(scalar_index);
    operand.name = scalar.name().c_str();
    operand.dtype = scalar.dtype().c_str();
    operand.kind = scalar.dtype().starts_with("float") ? KCD_REAL : KCD_INTEGER;
    return operand;
  }
  const v1::TensorOperand& tensor = bound.plan->tensors(index);
  const Layout& layout = bound.tensors[index].layout;
  operand.name = tensor.name().c_str();
  operand.dtype = tensor.dtype().c_str();
  operand.written = IsWritten(tensor);
  operand.rank = layout.sizes.size();
  operand.sizes = layout.sizes.data();
  operand.strides = layout.strides.data();
  return operand;
}

}  // namespace
}  // namespace kcd::client

// NOLINTBEGIN(google-build-using-namespace): the C functions must be global to be exported.
using namespace kcd;
using namespace kcd::client;
// NOLINTEND(google-build-using-namespace)

const char* kcd_version(void) {
  const InsideForkGate inside;
  static const std::string version(kVersion);
  return version.c_str();
}

int32_t kcd_error_code(const kcd_error* error) { return error ? error->code : 0; }
const char* kcd_error_message(const kcd_error* error) {
  return error ? error->message.c_str() : "";
}
void kcd_error_free(kcd_error* error) { delete error; }

kcd_error* kcd_client_create(const kcd_client_options* options, kcd_client** client) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_client_create", {static_cast<void*>(client)}));
    KCD_ASSIGN_OR_RETURN(const kcd_client_options given, ReadStruct(options));
    Options settings = Options::FromEnvironment();
    if (given.address) settings.address = given.address;
    if (given.nvrtc_fallback) settings.nvrtc_fallback = given.nvrtc_fallback;
    KCD_ASSIGN_OR_RETURN(auto connection, Connection::Create(std::move(settings)));
    KCD_ASSIGN_OR_RETURN(Client made, Client::Create(std::move(connection)));
    auto recorder = made.recorder()->WatchesLaunches() ? made.recorder() : nullptr;
    *client = new kcd_client{std::move(made), std::move(recorder)};
    return absl::OkStatus();
  });
}

void kcd_client_free(kcd_client* client) { Free(client); }

kcd_error* kcd_compile(kcd_client* client, const char* request, size_t request_bytes,
                       const kcd_hooks* hooks, kcd_kernel** kernel) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_compile", {client, request, static_cast<void*>(kernel)}));
    KCD_ASSIGN_OR_RETURN(const Hooks callbacks, ReadHooks(hooks));
    KCD_ASSIGN_OR_RETURN(auto parsed, ParseRequest({request, request_bytes}));
    KCD_ASSIGN_OR_RETURN(auto made, client->client.Compile(std::move(parsed), callbacks));
    *kernel = new kcd_kernel{std::move(made), client->recorder};
    return absl::OkStatus();
  });
}

int32_t kcd_current_device(void) {
  const InsideForkGate inside;
  const absl::StatusOr<const Device*> device = FindDevice(kCurrentDevice);
  return device.ok() ? (*device)->ordinal : -1;
}

kcd_error* kcd_load(kcd_client* client, const void* artifact, size_t artifact_bytes,
                    kcd_kernel** kernel) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_load", {client, artifact, static_cast<void*>(kernel)}));
    KCD_ASSIGN_OR_RETURN(auto made,
                         client->client.Load({static_cast<const char*>(artifact), artifact_bytes}));
    *kernel = new kcd_kernel{std::move(made), client->recorder};
    return absl::OkStatus();
  });
}

const void* kcd_kernel_artifact(const kcd_kernel* kernel, size_t* artifact_bytes) {
  *artifact_bytes = kernel->kernel().bytes().size();
  return kernel->kernel().bytes().data();
}

const char* kcd_kernel_target(const kcd_kernel* kernel) {
  return kernel->kernel().artifact().target().c_str();
}

void kcd_kernel_free(kcd_kernel* kernel) { Free(kernel); }

kcd_error* kcd_bind(kcd_kernel* kernel, int32_t device, const kcd_operand* operands, size_t count,
                    const kcd_hooks* hooks, kcd_binding** binding) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_bind", {kernel, static_cast<void*>(binding)}));
    KCD_ASSIGN_OR_RETURN(const Hooks callbacks, ReadHooks(hooks));
    KCD_ASSIGN_OR_RETURN(Operands matched,
                         ReadOperands(kernel->kernel().artifact().plan(), operands, count));
    KCD_ASSIGN_OR_RETURN(auto made, kernel->kernel().Bind(device, matched, callbacks));
    if (kernel->recorder) kernel->recorder->WarnIfUnchecked(*made, callbacks);
    *binding = new kcd_binding{std::move(made), std::move(matched.words), kernel->recorder};
    return absl::OkStatus();
  });
}

size_t kcd_binding_operand_count(const kcd_binding* binding) { return binding->words.size(); }

kcd_error* kcd_binding_operand(const kcd_binding* binding, size_t index, kcd_operand* operand) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_binding_operand", {binding, operand}));
    KCD_RETURN_IF_ERROR(CheckSize<kcd_operand>(operand->size));
    if (index >= binding->words.size()) {
      return InvalidArgument("there is no operand {}: the kernel has {}", index,
                             binding->words.size());
    }
    kcd_operand described = DescribeOperand(*binding, static_cast<int>(index));
    described.size = operand->size;
    std::memset(operand, 0, described.size);
    std::memcpy(operand, &described, std::min(described.size, sizeof described));
    return absl::OkStatus();
  });
}

size_t kcd_binding_workspace_bytes(const kcd_binding* binding) {
  return binding->binding->bound().workspace_bytes;
}

kcd_error* kcd_launch(const kcd_binding* binding, const kcd_value* values, void* workspace,
                      void* stream) {
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_launch", {binding, values}));
    thread_local std::vector<Word> words;
    words.resize(binding->words.size());
    std::memcpy(words.data(), values, words.size() * sizeof(Word));
    const auto address = std::bit_cast<uint64_t>(workspace);
    return binding->recorder ? binding->recorder->Launch(binding->binding, words, address, stream)
                             : binding->binding->Launch(words, address, stream);
  });
}

void kcd_binding_free(kcd_binding* binding) { Free(binding); }

kcd_error* kcd_check(void) { return Guarded(WaitAndTakeFaults); }
