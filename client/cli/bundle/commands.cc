#include "client/cli/declare.h"

namespace kcd::cli {

void DeclareBundles(CLI::App&, Actions&) {}

}  // namespace kcd::cli
