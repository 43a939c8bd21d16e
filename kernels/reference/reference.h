// Holds what a launch wrote against a float64 reference (docs/repros.md).
//
// A result is wrong if it lies outside the interval that these allowances give:
//
//   integers, bools and casts   none
//   + - * / and sqrt            rounding up or down
//   other functions             8 ulp, and the error of an approximate form where one may be used
//   a sum of n terms            32 roundings of the sum of magnitudes, and up to 16 sqrt(n) more
//   attention                   the worst case of its roundings. The backward pass is held to the
//                               `out` and `lse` that it was given.
//
// Past about 8 million operations, or a million scores, it checks a sample: rows that are spread
// from the first to the last, and as many again of those whose results are not finite. A sample
// leaves out captured tensors' gradients, and grad_key in float32 or beside those. A program's
// sample is 16,384 elements of each output, or as many as take 32 million operations.

#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kcd/v1/request.pb.h"
#include "kernels/expr/compiler.h"
#include "kernels/reference/bounds.h"

namespace kcd::reference {

// A tensor in host memory that it does not own.
struct View {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  std::string_view memory;
  int element_bytes = SizeOf(dtype);

  int rank() const { return static_cast<int>(sizes.size()); }
  // Broadcasting: coordinates count from the last dimension, and any suits a size of 1.
  int64_t Offset(std::span<const int64_t> coordinates) const;
  // 0 outside the memory, where only a damaged repro leads.
  expr::Number Load(int64_t offset) const;
  expr::Number At(std::span<const int64_t> coordinates) const { return Load(Offset(coordinates)); }
  // Calls `visit` with the coordinates of each NaN, or else each infinity, until it returns false.
  // It takes only the first place in a broadcast dimension.
  void ForEachNonFinite(bool nan, const std::function<bool(std::span<const int64_t>)>& visit) const;
};

// A launch that has ended. A tensor that was changed in place is in both maps.
struct Evidence {
  v1::CompileKernelRequest request;
  std::map<std::string, View> inputs;
  std::map<std::string, expr::Number> scalars;
  std::map<std::string, View> results;
  bool ignore_non_float = false;
  bool check_all = false;
  // Calls `work` with each number below `count`, on any threads, and waits.
  std::function<void(uint32_t count, const std::function<void(uint32_t)>& work)> in_parallel;
};

// A graph whose scope has a launch's inputs and scalars.
struct Formulas {
  explicit Formulas(const Evidence& evidence);

  expr::Graph graph;
  expr::Scope scope;
  // By Node::operand.
  std::vector<View> tensors;
  std::vector<expr::Number> scalars;
  Forms forms = Forms::kNone;
};

// For one thread.
class Evaluator {
 public:
  Evaluator(const Formulas& formulas, std::span<const expr::NodeId> roots);

  // Set each variable through this before Run, and read the roots after it.
  Bounds& operator[](expr::NodeId id) { return values_[id]; }
  void Run();
  size_t steps() const { return order_.size(); }

 private:
  Bounds Evaluate(const expr::Node& node) const;

  const Formulas& formulas_;
  std::vector<expr::NodeId> order_;
  std::vector<Bounds> values_;
};

// Counts the elements that are out of bounds. Any thread may use it.
class Tally {
 public:
  explicit Tally(const Evidence& evidence);

  // It passes over a name that is not among the results, or is to be ignored.
  void Compare(const std::string& name, std::span<const int64_t> coordinates, const Bounds& right);
  // What is wrong with the first output, by name. Nothing if all that was checked is right.
  std::optional<std::string> Verdict() const;

 private:
  struct Count {
    const View* result = nullptr;
    std::atomic<int64_t> checked = 0;
    int64_t wrong = 0;
    std::vector<int64_t> first;
    Bounds right;
  };

  std::map<std::string, Count> counts_;
  std::mutex mutex_;
};

// The row that an element of a result belongs to, or -1 if that result is not checked by rows.
using RowOf = std::function<int64_t(const std::string& result, std::span<const int64_t> at)>;

// Calls `visit` from several threads, with ranges of the rows below `count`. If there are over
// `most` and the evidence allows a sample, those are that many that are spread from the first to
// the last, and as many again in which a result is not finite. They are the same at each call.
void Sample(const Evidence& evidence, int64_t count, int64_t most, const RowOf& row_of,
            const std::function<void(int64_t, int64_t)>& visit);

int64_t ElementCount(std::span<const int64_t> sizes);

// The coordinates of the element with this number in a contiguous tensor.
void Unravel(int64_t number, std::span<const int64_t> sizes, std::span<int64_t> coordinates);

// The references, for pointwise kernels and reductions, for programs and for attention.
absl::Status CheckFused(const Evidence& evidence, Tally& tally);
absl::Status CheckProgram(const Evidence& evidence, Tally& tally);
absl::Status CheckAttention(const Evidence& evidence, Tally& tally);

}  // namespace kcd::reference
