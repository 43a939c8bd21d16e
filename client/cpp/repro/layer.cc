#include "client/cpp/repro/layer.h"

namespace kcd::client {

absl::StatusOr<Compiler> WithRepros(Compiler inner, const std::shared_ptr<Connection>&) {
  return inner;
}

}  // namespace kcd::client
