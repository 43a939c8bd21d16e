#include "kernels/tools/tools.h"

#include "kernels/tools/kinds.h"
#include "proto/support/kind.h"

namespace kcd::tools {

absl::Status KindTools::Check(const reference::Evidence& evidence, reference::Tally&) const {
  if (!TraitsOf(evidence.request).has_reference) return absl::OkStatus();
  return absl::InternalError("this kind of kernel claims a reference, and has none");
}

const KindTools& ToolsFor(const Request& request) {
  static const KindTools defaults;
  switch (request.kernel_case()) {
    case Request::kAttention:
      return ForAttention();
    case Request::kBuildBlockMask:
      return ForBlockMasks();
    case Request::kPointwise:
    case Request::kReduction:
      return ForFusedKernels();
    case Request::kProgram:
      return ForPrograms();
    default:
      return defaults;
  }
}

}  // namespace kcd::tools
