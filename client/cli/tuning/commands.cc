#include "client/cli/declare.h"

namespace kcd::cli {

void DeclareTuning(CLI::App&, Actions&) {}

}  // namespace kcd::cli
