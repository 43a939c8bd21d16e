// An attention request's query, key and value, checked against each other.

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kcd/v1/request.pb.h"
#include "kernels/attention/common/named_operands.h"
#include "kernels/plan/plan_builder.h"

namespace kcd::attention {

// The dimensions of query, key, value and out.
enum Dim { kBatch = 0, kHead = 1, kPosition = 2, kFeature = 3 };

// Rounded up to any tile, a length stays below 2^30, so index arithmetic in mods fits 32 bits.
inline constexpr int64_t kMaxLength = 1'000'000'000;
inline constexpr int kMaxHeadDim = 512;
// The forward pass has room for latent attention's keys, which end in 64 rotary columns.
inline constexpr int kMaxForwardKeyDim = 576;
// A warp has registers for this many columns of the output.
inline constexpr int kMostOwnColumns = 256;

constexpr int RoundUp(int value, int unit) { return (value + unit - 1) / unit * unit; }

struct Sequences;

// The extent of the score matrices. With `sequences`, the lengths are bounds.
struct Extent {
  SymInt batch;
  SymInt heads;
  SymInt queries;
  SymInt keys;
  std::shared_ptr<const Sequences> sequences;
};

struct Dropout {
  PlanTensor seed;
  // Of 2^16 draws, this many drop their weight.
  int dropped;

  // What a weight that is kept is multiplied by.
  float Scale() const {
    return dropped == 1 << 16 ? 0 : 0x1p16F / static_cast<float>((1 << 16) - dropped);
  }
};

struct Problem : Extent {
  PlanTensor query;
  PlanTensor key;
  PlanTensor value;
  // That of `out` and of the weights.
  DType dtype;
  int head_dim;
  int value_dim;
  float scale;
  std::optional<Dropout> dropout;
  std::optional<PlanTensor> sinks;
  std::optional<PlanTensor> key_scale;
  std::optional<PlanTensor> value_scale;

  // Those of `lse`.
  std::vector<SymInt> RowSizes() const { return {query.sizes.begin(), query.sizes.end() - 1}; }
  // Whether `value` is a view of the first columns of `key`.
  bool is_latent() const { return value.index == key.index; }
  bool has_float8_queries() const { return query.dtype != dtype; }
  bool has_float8_keys() const { return key.dtype != dtype; }
  bool has_wide_heads() const { return head_dim > kMostOwnColumns || value_dim > kMostOwnColumns; }
  SymInt heads_per_key_head() const { return heads / key.sizes[kHead]; }
  // 0 if all of the batch shares its keys and values, else 1.
  SymInt key_batch_step() const { return (key.sizes[kBatch] != 1).AsInt(); }
};

absl::Status CheckTarget(const Target& target);

// Refuses an operand, of those that are left for the mods, whose name is `reserved`.
absl::Status CheckNamesFree(const Operands& captured,
                            const std::function<bool(std::string_view)>& reserved);

absl::StatusOr<Problem> ReadProblem(const v1::Attention& request, const Operands& operands,
                                    NamedOperands& named, PlanBuilder& plan);

// Declares an input that the request need not list. If it does not, the example is contiguous, with
// `sizes`. The caller checks the sizes that a launch passes.
absl::StatusOr<PlanTensor> OptionalInput(const std::string& name, DType dtype,
                                         std::span<const SymInt> sizes, const Operands& operands,
                                         PlanBuilder& plan);

// Declares an output that must have this dtype. Without `strides`, it is contiguous.
absl::StatusOr<PlanTensor> TypedOutput(const std::string& name, DType dtype,
                                       std::span<const SymInt> sizes, const Operands& operands,
                                       PlanBuilder& plan, std::span<const SymInt> strides = {});

// Requires of every launch that `extent` is within kMaxLength, and has few enough tiles for an int.
absl::Status RequireWithinLimits(const Extent& extent, PlanBuilder& plan);

// Declares an output of `like`'s dtype and sizes, but with `features` in its last dimension. That
// dimension is contiguous, and the others lie in `like`'s order.
absl::StatusOr<PlanTensor> OutputLike(const std::string& name, const PlanTensor& like,
                                      SymInt features, const Operands& operands, PlanBuilder& plan);

// A float8 tensor with aligned rows, as one of half as many 16-bit elements.
PlanTensor InPairs(PlanTensor tensor);

// Whether each row of a four-dimensional tensor is a run of whole, aligned 16-byte chunks.
bool HasAlignedRows(const PlanTensor& tensor, PlanBuilder& plan);

}  // namespace kcd::attention
