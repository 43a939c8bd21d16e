#include "client/cpp/tuning/layer.h"

namespace kcd::client {

absl::StatusOr<Compiler> WithTuning(Compiler inner, const std::shared_ptr<Connection>&) {
  return inner;
}

}  // namespace kcd::client
