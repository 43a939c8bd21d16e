// Writes a host kernel's source and its parameters. walk.cuh explains runs, groups and steps.

#pragma once

#include <string>
#include <string_view>

#include "kernels/plan/parameter_struct.h"
#include "kernels/pointwise/body.h"

namespace kcd::host {

inline constexpr std::string_view kSymbol = "kcd_host";

// Of the base's members it uses the sizes, the streams and `tiled`.
struct HostSchedule : pointwise::Schedule {
  // Whether the inner group of dimensions is the reduced one.
  bool by_row = false;
  size_t inner_rank = 0;
  // A very long expression is compiled as scalar code, which bounds its compile time.
  bool vectorised = true;
  int run = 0;

  SymInt inner_count;
  SymInt groups;
  SymInt row_steps;
  // More than 1 if rows are split, and each pass is a launch.
  SymInt parts;
  SymInt tasks_per_block;
};

// The kernel's second parameter. It does the folds of `pass`, or with Body::Passes all that is
// left.
ParameterStruct LaunchParameter(int pass, SymInt tasks, PlanBuilder& plan);

// `params` has the captures, and gets the other members.
std::string WriteSource(const pointwise::Body& body, const HostSchedule& schedule,
                        ParameterStruct& params, PlanBuilder& plan);

}  // namespace kcd::host
