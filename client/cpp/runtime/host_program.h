// Runs bound plans on the CPU. Like the launcher, it knows no kernel family.

#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/binder.h"
#include "client/cpp/runtime/context.h"

namespace kcd::client {

// Stands for this process's CPU and memory. It has no driver.
const Device& HostDevice();

// A host artifact's shared objects, loaded into this process. Any thread may use it.
class HostProgram {
 public:
  static absl::StatusOr<std::unique_ptr<const HostProgram>> Load(const v1::Artifact& artifact);

  // Runs the steps to their end. OUT_OF_RANGE if one reported a fault. A `workspace` of 0 is taken
  // from the heap.
  absl::Status Run(const BoundPlan& bound, std::span<const Word> words, uint64_t workspace) const;

 private:
  using Function = void (*)(const void* const* parameters, int64_t block);

  std::vector<std::shared_ptr<void>> modules_;
  // One for each step, and null for a fill.
  std::vector<Function> functions_;
};

}  // namespace kcd::client
