// What kcdctl needs of a kind of kernel that neither its plan nor proto/support/kind.h tells.
//
// Each method has a default, so a kind needs no subclass to be replayed, shrunk and timed. Nothing
// here does I/O, and any thread may call it.

#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "kernels/expr/source.h"
#include "kernels/reference/reference.h"

namespace kcd::tools {

using Request = v1::CompileKernelRequest;

// A request's mask over its matrices of scores. It points into the request.
struct MaskProblem {
  expr::Source mask_mod;
  // Batch, heads, queries, keys.
  std::array<int64_t, 4> shape{};
  std::vector<uint32_t> block_size;
};

struct Work {
  // Floating-point operations of one launch.
  double operations = 0;
  // Whether only the share of them that the request's mask keeps is done.
  bool masked = false;
};

class KindTools {
 public:
  virtual ~KindTools() = default;

  // Replaying a repro.

  // Compares a launch's results with a reference. A kind that overrides it sets
  // KindTraits::has_reference.
  virtual absl::Status Check(const reference::Evidence& evidence, reference::Tally&) const;
  // Whether random values will do for an input whose own were not kept.
  virtual bool MayBeRandom(const Request&, const std::string& /*input*/) const { return true; }
  // For a backward pass, the request whose results it reads. Those are named by SavedResults, and
  // ListSavedResult adds to the backward pass the tensors that follow from one.
  virtual std::optional<Request> ForwardPass(const Request&) const { return std::nullopt; }
  virtual std::vector<std::string> SavedResults() const { return {}; }
  virtual void ListSavedResult(const v1::Tensor&, Request&) const {}

  // Shrinking a repro. The request need not be valid, before or after.

  // What a dimension stands for. Those with equal sizes and roles are cut together. By default they
  // pair off from the last, as in broadcasting.
  virtual std::string RoleOf(const v1::Tensor& tensor, int dim) const {
    return std::to_string(tensor.shape_size() - dim);
  }
  // Whether the request's options leave a tensor without a use.
  virtual bool IsUnused(const Request&, const std::string& /*tensor*/) const { return false; }
  // Edits of the request that make its shapes smaller, and leave its inputs' memory as it is.
  using Edit = std::function<void(Request&)>;
  virtual std::vector<Edit> ShapeEdits(const Request&) const { return {}; }
  // The request in a form in which any value of its one field of code can be made an output, and
  // then be read in that value's place.
  virtual std::optional<Request> Probe(const Request&) const { return std::nullopt; }

  // `kcdctl bench` and `kcdctl mask`.

  // The tensors of which a launch reads at most one element for each that it computes.
  virtual std::set<std::string> Tables(const Request&) const { return {}; }
  // For a valid request's examples. Nothing if it is not known.
  virtual std::optional<Work> CountWork(const Request&) const { return std::nullopt; }
  virtual absl::StatusOr<MaskProblem> ReadMask(const Request&) const {
    return InvalidArgument("this request has no mask; give an attention or a build_block_mask");
  }
};

const KindTools& ToolsFor(const Request& request);

}  // namespace kcd::tools
