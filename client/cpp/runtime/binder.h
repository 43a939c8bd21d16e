// Evaluates a launch plan for one set of shapes. Pure: it needs no GPU, and any thread may call it.
//
// Throughout, ABORTED means that the operands are valid but this artifact does not serve them.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/operands.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd::client {

inline constexpr uint64_t kWorkspaceAlignment = 256;

// An address that is known only at launch.
struct Place {
  static constexpr int kWorkspace = -1;
  static constexpr int kFaultWord = -2;

  // A tensor's index, or one of the above.
  int base = 0;
  int64_t offset = 0;
};

struct BoundFill {
  Place place;
  uint64_t words = 0;
  uint32_t pattern = 0;
};

using Dims = std::array<uint32_t, 3>;

struct BoundLaunch {
  // An index into the plan's steps.
  int step = 0;
  Dims grid{};
  Dims block{};
  std::optional<Dims> cluster;
  uint32_t shared_bytes = 0;
  bool start_early = false;
  // Where each parameter starts in BoundPlan::parameters.
  std::vector<size_t> parameters;
};

// A plan evaluated as far as it can be without addresses and float scalars. It points into the
// plan.
struct BoundPlan {
  struct Tensor {
    Layout layout;
    uint64_t extent_bytes = 0;
    bool passed = false;
  };
  // Each `at` is an offset into `parameters`.
  struct AddressPatch {
    size_t at;
    Place place;
  };
  struct ScalarPatch {
    size_t at;
    size_t word;
    DType dtype;
  };
  struct TensorMapPatch {
    size_t at;
    Place place;
    const v1::TensorMap* recipe;
    std::array<uint64_t, 5> sizes;
    std::array<uint64_t, 4> strides;
  };

  const v1::LaunchPlan* plan = nullptr;
  std::vector<Tensor> tensors;
  uint64_t workspace_bytes = 0;
  // Steps that have nothing to do are left out.
  std::vector<std::variant<BoundFill, BoundLaunch>> steps;

  // The parameters of every launch, with zeros where a patch goes.
  std::string parameters;
  std::vector<AddressPatch> addresses;
  std::vector<ScalarPatch> scalars;
  std::vector<TensorMapPatch> tensor_maps;

  // The integer scalars that the plan's values read: each one's index among the words, and the
  // word.
  std::vector<std::pair<size_t, Word>> assumed;

  bool HoldsFor(std::span<const Word> words) const;
};

// Does steps 2 to 4 of kcd/v1/plan.proto, and those checks of step 5 that need no address.
absl::StatusOr<BoundPlan> Bind(const v1::LaunchPlan& plan, const Operands& operands, int sm_count);

// Whether the tensors that were passed lie where this variant can take them.
absl::Status CheckPassedAlignment(const BoundPlan& bound, std::span<const Word> words);

// The rest of step 5, once every tensor has an address. Also checks the scalars' ranges.
absl::Status CheckWords(const BoundPlan& bound, std::span<const Word> words);

// Writes the addresses and scalars into a copy of `bound.parameters`. This is the part of step 6
// that needs no driver.
struct Bases {
  std::span<const Word> words;
  uint64_t workspace = 0;
  uint64_t fault_word = 0;

  uint64_t Resolve(Place place) const;
};
void PatchParameters(const BoundPlan& bound, const Bases& bases, char* parameters);

// The artifact's own request, with these operands as its examples.
absl::StatusOr<v1::CompileKernelRequest> RequestFor(const v1::Artifact& artifact,
                                                    const Operands& operands, int sm_count);

}  // namespace kcd::client
