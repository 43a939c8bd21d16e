#include <algorithm>

#include "client/cpp/api/c_api.h"
#include "client/cpp/tuning/tuner.h"
#include "kcd/tuning.h"
#include "proto/support/request_file.h"

kcd_error* kcd_tune(kcd_client* client, kcd_kernel* kernel, int32_t device,
                    const kcd_operand* operands, size_t count, void* stream, const kcd_hooks* hooks,
                    size_t* timed) {
  using namespace kcd::client;  // NOLINT(google-build-using-namespace)
  return Guarded([&]() -> absl::Status {
    if (timed) *timed = 0;
    KCD_RETURN_IF_ERROR(NotNull("kcd_tune", {client, kernel}));
    KCD_ASSIGN_OR_RETURN(const Hooks callbacks, ReadHooks(hooks));
    KCD_ASSIGN_OR_RETURN(const Operands given,
                         ReadOperands(kernel->kernel().artifact().plan(), operands, count));
    KCD_ASSIGN_OR_RETURN(
        const TuneReport report,
        client->client.Tune(*kernel->tuned, device, given, {.stream = stream}, callbacks));
    if (!report.stored.ok() && callbacks.warn) {
      callbacks.warn(fmt::format("the kernel is tuned for this process only: {}",
                                 kcd::Message(report.stored)));
    }
    const auto was_timed = [](const TuneReport::Candidate& each) { return each.seconds > 0; };
    if (timed) *timed = std::ranges::count_if(report.candidates, was_timed);
    return absl::OkStatus();
  });
}

kcd_error* kcd_prepare_tuning(kcd_client* client, const char* request, size_t request_bytes,
                              const kcd_hooks* hooks) {
  using namespace kcd::client;  // NOLINT(google-build-using-namespace)
  return Guarded([&]() -> absl::Status {
    KCD_RETURN_IF_ERROR(NotNull("kcd_prepare_tuning", {client, request}));
    KCD_ASSIGN_OR_RETURN(const Hooks callbacks, ReadHooks(hooks));
    KCD_ASSIGN_OR_RETURN(auto parsed, kcd::ParseRequest({request, request_bytes}));
    return client->client.PrepareTuning(std::move(parsed), callbacks);
  });
}

void kcd_kernel_ignore_tuning(kcd_kernel* kernel) {
  const kcd::client::InsideForkGate inside;
  kernel->tuned->IgnoreTuning();
}

const char* kcd_binding_configuration(const kcd_binding* binding) {
  return binding->binding->artifact().provenance().request().configuration().c_str();
}
