#include "kernels/tools/tools.h"

#include "kernels/tools/kinds.h"

namespace kcd::tools {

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
