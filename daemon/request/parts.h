#pragma once

#include <span>
#include <variant>
#include <vector>

#include "daemon/pool/job.h"
#include "daemon/store/module_cache.h"

namespace kcd {

// The parts of a module that is assembled (Assembly in artifact.proto), while they are gathered.
// Each is cached and compiled as a module is.
class ModuleParts {
 public:
  // Looks them up. `whole` is the module's job.
  ModuleParts(Job whole, const v1::Compiler& compiler, ModuleCache& modules);

  // The jobs for those that were not found.
  const std::vector<Job>& missing() const { return missing_; }

  // The job that assembles the module, or else why a part is lacking. `compiled` is what came of
  // the missing.
  std::variant<Job, Delivery> Join(std::span<const Delivery> compiled) const;

 private:
  Job whole_;
  // Null for the missing.
  std::vector<Blob> found_;
  std::vector<Job> missing_;
};

}  // namespace kcd
