// The scores of an attention launch, with their masks and mods, for its reference.

#pragma once

#include <array>
#include <cmath>
#include <deque>

#include "kernels/reference/reference.h"

namespace kcd::reference {

// A batch, a head, and a query or a key.
using Position = std::array<int64_t, 3>;

// A number, and how far from it a right kernel's may lie.
struct Estimate {
  double value = 0;
  double error = 0;

  static Estimate Of(const Bounds& bounds);
  double Reach() const { return std::abs(value) + error; }
  Estimate operator-(Estimate other) const { return {value - other.value, error + other.error}; }
  Estimate operator*(Estimate other) const {
    return {value * other.value, error * other.Reach() + std::abs(value) * other.error};
  }
  void operator+=(Estimate other) { *this = {value + other.value, error + other.error}; }
};

// What all threads share.
struct AttentionProblem {
  // A look-up in a tensor whose gradient is wanted.
  struct Site {
    std::string gradient;
    // Into a contiguous tensor.
    expr::NodeId offset = -1;
    expr::NodeId slope = -1;
  };

  explicit AttentionProblem(const Evidence& evidence) : evidence(evidence), formulas(evidence) {}
  absl::Status Read();

  const View& Input(const std::string& name) const { return evidence.inputs.at(name); }
  // The relative error of a float32 sum with this many terms. Tensor cores truncate.
  static double SumError(int64_t terms) { return (16 + static_cast<double>(terms) / 4) * 0x1p-23; }
  // Of one row of each.
  Estimate Dot(const View& a, Position in_a, const View& b, Position in_b) const;
  // What dropout multiplies a weight by, and 1 without dropout.
  Estimate DropoutFactor(Position query, int64_t key) const;
  Position KeyFor(Position query, int64_t key) const;

  const Evidence& evidence;
  const v1::Attention& request = evidence.request.attention();
  int64_t batch = 0, heads = 0, queries = 0, keys = 0, key_batch = 0, key_heads = 0;
  double scale = 0;
  // Relative, of rounding to the tensors' dtype, and of a matrix product's terms.
  double roundoff = 0, tf32_error = 0;
  // Absolute, of rounding a subnormal number to that dtype.
  double underflow = 0;

  Formulas formulas;
  std::array<expr::NodeId, 4> coordinates{};
  expr::NodeId raw_score = -1, mask = -1, score = -1, slope = -1;
  std::vector<Site> sites;

 private:
  absl::Status ReadShapes();
  void AddSites(const std::string& name);

  std::deque<std::string> contiguous_copies_;
};

// For one thread.
class Scores {
 public:
  explicit Scores(const AttentionProblem& problem);

  // After the mods. It reaches down to -inf where the mask may be false, and is nothing where it
  // is.
  std::optional<Bounds> At(Position query, int64_t key);
  // A slope or an offset at the last place that had a score.
  const Bounds& operator[](expr::NodeId node) { return score_[node]; }

 private:
  enum class Block : uint8_t { kEmpty, kPartial, kFull };
  Block BlockAt(Position query, int64_t key);

  const AttentionProblem& problem_;
  const View& query_ = problem_.Input("query");
  const View& key_ = problem_.Input("key");
  Evaluator mask_;
  Evaluator score_;
  // The line of the block lists that was read last.
  Position line_ = {-1, -1, -1};
  std::vector<Block> blocks_;
};

}  // namespace kcd::reference
