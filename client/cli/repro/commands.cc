#include "client/cli/declare.h"

namespace kcd::cli {

void DeclareRepros(CLI::App&, Actions&) {}

}  // namespace kcd::cli
