#include "kernels/fused/rewrites.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "kernels/fused/folding.h"
#include "kernels/fused/schedule.h"

namespace kcd::fused {
namespace {

using expr::Op;
using ir::Value;

constexpr int kLongestUnrolled = 4;
constexpr size_t kMostUnrolledStreams = 48;

bool VariesAlongRows(const Stream& stream) { return !stream.per_row; }

// The dimension to unroll, or -1. It goes by the example, since either answer is right.
int ShortDimension(const Problem& problem) {
  std::vector<int> dims = problem.order;
  std::erase_if(dims, [&](int dim) { return problem.sizes[dim].example() == 1; });
  if (dims.size() < 2 || problem.CountOf(dims).example() == 0) return -1;
  const int dim = dims.back();
  const int next = dims[dims.size() - 2];
  const auto size = static_cast<size_t>(problem.sizes[dim].example());
  const Body& body = problem.body;
  if (problem.is_reduced[dim] || size > kLongestUnrolled ||
      size * body.streams.size() > kMostUnrolledStreams || size * body.folds.size() > kMaxFolds ||
      size * body.Instructions() > kMostInstructions) {
    return -1;
  }
  bool merges = !problem.is_reduced[next];
  size_t widest = 0;
  for (const Stream& stream : body.streams) {
    if (stream.role == Stream::Role::kColumnSum) return -1;
    merges &= stream.strides[next].example() ==
              stream.strides[dim].example() * static_cast<int64_t>(size);
    if (!stream.cached) widest = std::max<size_t>(widest, stream.ElementBytes());
  }
  return merges || size * widest % kVectorBytes == 0 ? -1 : dim;
}

// Adds to a body what an earlier form of it did at one place of a dimension.
class Unroller {
 public:
  Unroller(Problem& problem, int dim)
      : problem_(problem),
        body_(problem.body),
        dim_(dim),
        streams_(std::exchange(body_.streams, {})),
        folds_(std::exchange(body_.folds, {})),
        faults_(body_.faults),
        row_faults_(body_.row_faults) {
    body_.faults = body_.row_faults = body_.graph.Int(DType::kInt32, 0);
  }

  void Add(int64_t place) {
    copies_.clear();
    // A shift may use a fold, and a fold a stream, so they go in the order of their variables.
    std::map<NodeId, std::function<NodeId()>> sources;
    for (const Stream& stream : streams_) {
      if (stream.IsInput()) sources[stream.node] = [&] { return AddInput(stream, place); };
    }
    for (const Folded& fold : folds_) {
      sources[fold.results[0]] = [&] {
        return body_.AddFold(fold.kind, Copy(fold.input), fold.form);
      };
    }
    for (const auto& [variable, add] : sources) copies_[variable] = add();
    for (const Stream& stream : streams_) {
      if (stream.IsInput()) continue;
      body_.streams.push_back(Moved(stream, place));
      body_.streams.back().node = Copy(stream.node);
    }
    body_.faults = body_.graph.Apply(Op::kOr, {body_.faults, Copy(faults_)});
    body_.row_faults = body_.graph.Apply(Op::kOr, {body_.row_faults, Copy(row_faults_)});
  }

  void Finish() {
    body_.streams.insert(body_.streams.end(), inputs_.begin(), inputs_.end());
    body_.OrderFolds();
  }

 private:
  NodeId Copy(NodeId node) { return body_.graph.Substitute({&node, 1}, copies_)[0]; }

  Stream Moved(Stream stream, int64_t place) {
    const SymInt offset = std::exchange(stream.strides[dim_], 0) * place;
    if (stream.shift >= 0) stream.shift = Copy(stream.shift);
    if (stream.tensor) {
      stream.tensor = &problem_.tensors.emplace_back(Advanced(*stream.tensor, offset));
    }
    return stream;
  }

  NodeId AddInput(const Stream& stream, int64_t place) {
    const expr::Node variable = body_.graph[stream.node];
    const SymInt stride = stream.strides[dim_];
    Stream moved = Moved(stream, place);
    // A coordinate is the first place's plus a number, and a broadcast input is the first place's.
    if (place > 0 && !stream.tensor) {
      const NodeId gain = problem_.captures.Integer(body_.graph, stride * place, variable.dtype);
      return body_.graph.Apply(Op::kAdd, {stream.node, gain});
    }
    if (place > 0 && moved.shift == stream.shift && stride.example() == 0 &&
        static_cast<bool>(stride == 0)) {
      return stream.node;
    }
    if (place > 0) moved.node = body_.NewVariable(variable.dtype, variable.range);
    return inputs_.emplace_back(std::move(moved)).node;
  }

  Problem& problem_;
  Body& body_;
  int dim_;
  // The body as it was.
  std::vector<Stream> streams_;
  std::vector<Folded> folds_;
  NodeId faults_;
  NodeId row_faults_;

  std::vector<Stream> inputs_;
  // What each of its variables is at the place that is being added.
  std::map<NodeId, NodeId> copies_;
};

// Rewrites one fold, and tells whether there was one to rewrite.
bool FoldOneOnline(Body& body) {
  expr::Graph& graph = body.graph;
  const std::vector<bool> varying = body.Varying(VariesAlongRows);
  for (Folded& fold : body.folds) {
    const expr::Node term = graph[fold.input];
    const bool is_square = term.op == Op::kMul && term.arg[0] == term.arg[1];
    if (fold.kind != expr::Fold::kSum || fold.form != Folded::Form::kWhole ||
        !IsFloat(term.dtype) || !(is_square || term.op == Op::kExp)) {
      continue;
    }
    const expr::Node difference = graph[term.arg[0]];
    if (difference.op != Op::kSub || varying[difference.arg[1]]) continue;
    const NodeId x = difference.arg[0];
    const Value centre(graph, difference.arg[1]);
    const auto waits = [&](size_t i) { return body.folds[i].pass + 1 == fold.pass; };
    if (fold.pass == 0 || std::ranges::any_of(body.SourcesOf({&x, 1}).folds, waits)) continue;

    // Squares suit a mean: about another centre, the mean's own rounding would count at first
    // order. Exponentials suit a maximum: a lesser centre may be -inf, which makes a term NaN.
    const auto suits = [&](size_t i) {
      const Folded& source = body.folds[i];
      if (source.kind == expr::Fold::kMax || source.form == Folded::Form::kExponentials)
        return !is_square;
      return is_square && source.kind == expr::Fold::kSum && source.input == x;
    };
    if (std::ranges::none_of(body.SourcesOf({&difference.arg[1], 1}).folds, suits)) continue;

    const NodeId total = fold.results[0];
    const Value first(graph, body.NewVariable(term.dtype));
    const Value second(graph, body.NewVariable(term.dtype));
    fold = {expr::Fold::kSum,
            x,
            {first.id(), second.id()},
            is_square ? Folded::Form::kMoments : Folded::Form::kExponentials};
    if (is_square) {
      const Value count = Value(graph, body.count).As(term.dtype);
      body.Substitute({{total, (second + (first - centre) * (first - centre) * count).id()}});
    } else {
      body.Substitute({{total, (second * Apply(Op::kExp, first - centre)).id()}});
      const auto greatest = std::ranges::find_if(body.folds, [&](const Folded& other) {
        return other.kind == expr::Fold::kMax && other.input == x;
      });
      if (greatest != body.folds.end()) {
        const NodeId result = greatest->results[0];
        // The new fold takes the earlier place, since folds between the two may use the maximum.
        if (&*greatest < &fold) std::swap(*greatest, fold);
        body.Substitute({{result, first.id()}});
      }
    }
    body.OrderFolds();
    return true;
  }
  return false;
}

// a / b as a * (1 / b), within 2 ulp. The scale keeps the reciprocal a normal number.
Value ByReciprocal(Value a, Value b) {
  const Value size = Apply(Op::kAbs, b);
  const Value scale = Select(size < b.Float(0x1p-100), b.Float(0x1p32),
                             Select(b.Float(0x1p100) < size, b.Float(0x1p-32), b.Float(1)));
  return a * (b.Float(1) / (b * scale)) * scale;
}

}  // namespace

void UnrollShortDimension(Problem& problem) {
  for (int dim = ShortDimension(problem); dim >= 0; dim = ShortDimension(problem)) {
    const int64_t size = std::exchange(problem.sizes[dim], 1).Specialise();
    Unroller unroller(problem, dim);
    for (int64_t place = 0; place < size; ++place) unroller.Add(place);
    unroller.Finish();
    std::erase(problem.order, dim);
  }
}

void FoldOnline(Body& body) {
  while (FoldOneOnline(body)) {
  }
}

void ShareDivisions(Body& body) {
  const std::vector<bool> tolerant = body.TolerantNodes();
  const std::vector<bool> varying = body.Varying(VariesAlongRows);
  std::map<NodeId, NodeId> replacements;
  for (const NodeId id : body.graph.Reachable(body.Roots())) {
    const expr::Node node = body.graph[id];
    if (node.op == Op::kDiv && node.dtype == DType::kFloat32 && tolerant[id] && varying[id] &&
        !varying[node.arg[1]]) {
      replacements[id] = ByReciprocal({body.graph, node.arg[0]}, {body.graph, node.arg[1]}).id();
    }
  }
  body.Substitute(replacements);
}

}  // namespace kcd::fused
