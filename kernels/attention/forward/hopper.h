// Plans Hopper's forward kernel, hopper.cuh.

#pragma once

#include <optional>
#include <string>

#include "kernels/attention/forward/outputs.h"

namespace kcd::attention {

// Why that kernel cannot serve the request, or "" if it can.
std::string HopperObstacle(const Context& context, const Outputs& outputs);

// Returns the map that it made, if anything is masked.
std::optional<TileMap> LaunchHopper(const Context& context, const Outputs& outputs);

}  // namespace kcd::attention
