#include "client/cpp/bundle/layer.h"

namespace kcd::client {

absl::StatusOr<Compiler> WithBundles(Compiler inner, const std::shared_ptr<Connection>&) {
  return inner;
}

}  // namespace kcd::client
