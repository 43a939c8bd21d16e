#pragma once

#include <chrono>

namespace kcd {

using Clock = std::chrono::steady_clock;

}  // namespace kcd
