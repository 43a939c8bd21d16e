#include "client/cpp/client.h"

#include "client/cpp/bundle/layer.h"
#include "client/cpp/repro/layer.h"
#include "client/cpp/tuning/layer.h"
#include "client/cpp/tuning/records.h"

namespace kcd::client {

absl::StatusOr<Client> Client::Create(std::shared_ptr<Connection> connection) {
  KCD_ASSIGN_OR_RETURN(auto recorder, repro::Recorder::Create(connection));
  return Client(std::move(connection), std::move(recorder));
}

Client::Client(std::shared_ptr<Connection> connection, std::shared_ptr<repro::Recorder> recorder)
    : connection_(std::move(connection)), recorder_(std::move(recorder)) {
  Compiler tuned = WithTuning(CompilerOn(connection_), connection_);
  Compiler bundled = WithBundles(std::move(tuned), connection_->options());
  compiler_ = WithRepros(std::move(bundled), recorder_);
}

absl::StatusOr<std::unique_ptr<TunedKernel>> Client::Compile(v1::CompileKernelRequest request,
                                                             const Hooks& hooks) const {
  KCD_ASSIGN_OR_RETURN(auto kernel, Kernel::Compile(std::move(request), compiler_, hooks));
  return std::make_unique<TunedKernel>(std::move(kernel), TuningEpoch(), connection_->options());
}

absl::StatusOr<std::unique_ptr<TunedKernel>> Client::Load(std::string bytes) const {
  KCD_ASSIGN_OR_RETURN(auto kernel, Kernel::Load(std::move(bytes), compiler_));
  return std::make_unique<TunedKernel>(std::move(kernel), /*epoch=*/0, connection_->options());
}

absl::StatusOr<TuneReport> Client::Tune(TunedKernel& kernel, int ordinal, const Operands& operands,
                                        TuneOptions options, const Hooks& hooks) const {
  KCD_ASSIGN_OR_RETURN(options.bundles_only, RunsFromBundlesAlone(connection_->options()));
  return client::Tune(connection_, kernel, ordinal, operands, options, hooks);
}

absl::Status Client::PrepareTuning(v1::CompileKernelRequest request, const Hooks& hooks) const {
  KCD_ASSIGN_OR_RETURN(const bool alone, RunsFromBundlesAlone(connection_->options()));
  return alone ? absl::OkStatus() : client::PrepareTuning(*connection_, std::move(request), hooks);
}

}  // namespace kcd::client
