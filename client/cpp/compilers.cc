#include "client/cpp/compilers.h"

#include "client/cpp/bundle/layer.h"
#include "client/cpp/repro/layer.h"
#include "client/cpp/tuning/layer.h"

namespace kcd::client {

absl::StatusOr<Compiler> LayeredCompiler(const std::shared_ptr<Connection>& connection) {
  KCD_ASSIGN_OR_RETURN(Compiler tuned, WithTuning(CompilerOn(connection), connection));
  KCD_ASSIGN_OR_RETURN(Compiler bundled, WithBundles(std::move(tuned), connection));
  return WithRepros(std::move(bundled), connection);
}

}  // namespace kcd::client
