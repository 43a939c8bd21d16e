// The layer that writes repros of compiles.

#pragma once

#include <memory>

#include "client/cpp/common/compiler.h"
#include "client/cpp/repro/recorder.h"

namespace kcd::client {

// Runs each compile of `inner` through Recorder::Compile.
Compiler WithRepros(Compiler inner, std::shared_ptr<const repro::Recorder> recorder);

}  // namespace kcd::client
