// The scores of an attention launch, with their masks and mods, for its reference.

#pragma once

#include <array>
#include <cmath>
#include <deque>

#include "kernels/reference/attention_sequences.h"

namespace kcd::reference {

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

// What all threads share. A `query` is a row of that tensor (attention_sequences.h), and a `key`
// counts from the start of the query's sequence.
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

  // `key` and `value` are as the launch left them, with any new keys.
  const View& Input(const std::string& name) const {
    if (latent_values_ && name == "value") return *latent_values_;
    const bool is_cache = (name == "key" || name == "value") && evidence.results.contains(name);
    return (is_cache ? evidence.results : evidence.inputs).at(name);
  }
  // The relative error of a float32 sum with this many terms. Tensor cores truncate.
  static double SumError(int64_t terms) { return (16 + static_cast<double>(terms) / 4) * 0x1p-23; }
  // Of one row of each.
  Estimate Dot(const View& a, Position in_a, const View& b, Position in_b) const;
  // What dropout multiplies a weight by, and 1 without dropout.
  Estimate DropoutFactor(Position query, int64_t key) const;
  // The key's row.
  Position KeyFor(Position query, int64_t key) const;
  // How many keys the query's sequence has, or 0 if it belongs to none.
  int64_t KeysOf(Position query) const;
  // The element of the scale tensor `name` for a sequence and a head of keys, or 1 without one.
  double Scale(const std::string& name, int64_t b, int64_t key_h) const;
  Estimate ScaleFor(const std::string& name, Position query) const;
  // -inf without sinks, and for a query that belongs to no sequence.
  double SinkOf(Position query) const;

  const Evidence& evidence;
  const v1::Attention& request = evidence.request.attention();
  // The sizes of the tensors.
  int64_t batch = 0, heads = 0, queries = 0, key_batch = 0, key_heads = 0, key_rows = 0;
  // The most that any sequence has.
  int64_t keys = 0;
  // Nothing if the launch had to report its sequences as a fault.
  std::optional<SequenceLayout> layout;
  double scale = 0;
  // Relative, of rounding to the tensors' dtype, and of a matrix product's terms.
  double roundoff = 0, tf32_error = 0;
  // Absolute, of rounding a subnormal number to that dtype.
  double underflow = 0;
  // That of `out`.
  DType dtype = DType::kFloat32;

  Formulas formulas;
  std::array<expr::NodeId, 4> coordinates{};
  expr::NodeId raw_score = -1, mask = -1, score = -1, slope = -1;
  std::vector<Site> sites;

 private:
  absl::Status ReadShapes();
  void AddSites(const std::string& name);

  std::optional<View> latent_values_;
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
