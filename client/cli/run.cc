#include "base/file.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/support/npy.h"
#include "client/cli/support/output.h"
#include "client/cli/support/trial.h"

namespace kcd::cli {
namespace {

absl::Status LaunchAndReport(const Trial& trial) {
  KCD_RETURN_IF_ERROR(trial.launch_watched());
  const client::BoundPlan& bound = trial.binding.bound();
  for (int i = 0; i < bound.plan->tensors_size(); ++i) {
    const v1::TensorOperand& tensor = bound.plan->tensors(i);
    if (!client::IsWritten(tensor)) continue;
    const client::Layout& layout = bound.tensors[i].layout;
    KCD_ASSIGN_OR_RETURN(const std::string bytes,
                         trial.memory.Read(trial.words[i], bound.tensors[i].extent_bytes));
    const Array array{*ParseDType(tensor.dtype()), layout.sizes, Gather(bytes, layout)};
    std::string destination;
    if (const auto file = trial.output_files.find(tensor.name());
        file != trial.output_files.end()) {
      KCD_RETURN_IF_ERROR(WriteFileAtomically(file->second, EncodeNpy(array)));
      destination = " -> " + Printable(file->second);
    }
    fmt::print("{}: {} {}, {}{}\n", tensor.name(), tensor.dtype(), client::FormatSizes(array.sizes),
               Summary(array), destination);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Run(const std::shared_ptr<client::Connection>& connection, const RunOptions& options) {
  return WithTrial(connection, options, "run", LaunchAndReport);
}

}  // namespace kcd::cli
