#include "kernels/attention/sequences/index.h"

#include <fmt/format.h>

#include <array>

namespace kcd::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kLists = 5;
constexpr int64_t kMinusInfinity = 0xff800000;

// The struct Filled of sides.cuh.
ParameterStruct FilledFields(const PlanTensor* result, PlanBuilder& plan) {
  std::array<SymInt, 4> strides;
  SymInt units = 0;
  int unit_bytes = 0;
  if (result != nullptr) {
    const int element = SizeOf(result->dtype);
    const bool has_columns = result->rank() == 4;
    const bool aligned = has_columns && HasAlignedRows(*result, plan);
    for (int dim = 0; dim < result->rank(); ++dim) strides[dim] = result->strides[dim] * element;
    if (aligned) strides[kFeature] = 16;
    unit_bytes = aligned ? 16 : element;
    units = has_columns ? result->sizes[kFeature] * element / unit_bytes : 1;
  }
  ParameterStruct fields(plan, "Filled");
  fields.Pointer("char*", "data",
                 result != nullptr ? std::optional(plan.AddressOf(*result)) : std::nullopt);
  fields.Array("long long", "strides", 8, strides);
  fields.Int32("units", units);
  fields.Int32("unit_bytes", unit_bytes);
  fields.Uint32("word", result != nullptr && result->rank() == 3 ? kMinusInfinity : 0);
  return fields;
}

}  // namespace

void Describe(Kernel& kernel, std::string_view name, const std::optional<PieceList>& list) {
  ParameterStruct fields(kernel.plan(), "PieceList");
  fields.Pointer("Piece*", "pieces", list ? std::optional(list->pieces) : std::nullopt);
  fields.Pointer("PieceRange*", "ranges", list ? std::optional(list->ranges) : std::nullopt);
  fields.Pointer("unsigned*", "count", list ? std::optional(list->count) : std::nullopt);
  kernel.params().Struct(name, fields);
}

SequenceIndex::SequenceIndex(const Problem& problem, PlanBuilder& plan)
    : problem_(problem), sequences_(*problem.sequences), plan_(plan), counter_(plan.Workspace(4)) {}

PieceList SequenceIndex::NewList(SymInt capacity) {
  return {plan_.Workspace(capacity * 8), plan_.Workspace(sequences_.batch * 8), plan_.Workspace(4),
          capacity};
}

void SequenceIndex::CutQueries(int size, bool last_first) {
  piece_queries_ = size;
  last_queries_first_ = last_first;
  query_pieces_ = NewList(sequences_.MostPieces(sequences_.query, size));
}

void SequenceIndex::CutKeys(int size) {
  piece_keys_ = size;
  key_pieces_ = NewList(sequences_.MostPieces(sequences_.key, size));
}

void SequenceIndex::Decode(const Decoding& decoding) {
  decoding_ = decoding;
  const SymInt batch = sequences_.batch;
  const SymInt each = Min(sequences_.query.most, decoding.most_queries);
  const SymInt queries = Min(batch * each, sequences_.MostRows(sequences_.query));
  const int rows = decoding.fragment_rows;
  const SymInt fragments = Min(batch * CeilDiv(each * decoding.packed_heads, rows),
                               (queries * decoding.packed_heads + batch * (rows - 1)) / rows);
  combined_queries_ = NewList(queries);
  // A fragment has one split even if it has too few keys for one.
  splits_ = NewList(Min(fragments + decoding.splits,
                        fragments * Max(sequences_.key.most / decoding.least_split_keys, 1)));
  if (decoding.finishes_unsplit) partial_splits_ = NewList(Min(splits_->capacity, decoding.splits));
}

void SequenceIndex::DescribeQueryPieces(Kernel& kernel) const {
  kernel.Constant("kPieceQueries", piece_queries_);
  Describe(kernel, "query_pieces", query_pieces_);
}

void SequenceIndex::DescribeSide(Kernel& kernel, const PlanTensor& tensor,
                                 const Sequences::Side& side,
                                 const std::vector<PlanTensor>& results) {
  ParameterStruct fields(plan_, "Side");
  DescribeTable("starts", side.starts, fields, plan_);
  DescribeTable("lengths", side.lengths, fields, plan_);
  fields.Int32("rows", side.rows);
  fields.Int32("most", side.most);
  fields.Int32("heads", tensor.sizes[kHead]);
  for (size_t i = 0; i < 3; ++i) {
    fields.Struct(fmt::format("results[{}]", i),
                  FilledFields(i < results.size() ? &results[i] : nullptr, plan_));
  }
  kernel.params().Struct(tensor.name, fields);
}

// For each sequence, or -1 for as many as it has queries.
SymInt SequenceIndex::NewKeys() const {
  if (sequences_.AppendsByQuery()) return -1;
  return sequences_.new_key ? sequences_.new_key->sizes[kPosition] : 0;
}

void SequenceIndex::Launch() {
  Kernel kernel(plan_, "index_sequences", "sequences/index_sequences.cuh");
  kernel.Include("attention/sequences/sides.cuh");
  DescribeSide(kernel, problem_.query, sequences_.query, query_results_);
  DescribeSide(kernel, problem_.key, sequences_.key, key_results_);
  ParameterStruct& params = kernel.params();
  DescribeTable("key_entries", sequences_.key_entries, params, plan_);
  DescribeTable("page_table", sequences_.page_table, params, plan_);
  Describe(kernel, "query_pieces", query_pieces_);
  Describe(kernel, "key_pieces", key_pieces_);
  Describe(kernel, "combined_queries", combined_queries_);
  Describe(kernel, "splits", splits_);
  Describe(kernel, "partial_splits", partial_splits_);
  kernel.Constant("kLists", kLists);
  params.Pointer("SequenceRecord*", "records", sequences_.records);
  params.Pointer("unsigned*", "work_counter", counter_);
  params.Pointer("int*", "fault", plan_.FaultWord());
  params.Int32("fault_code",
               plan_.AddFault("a sequence's start, length, entry or page is out of range; the "
                              "starts must never decrease, and each length must fit its tensor, "
                              "its pages and the greatest length that was given"));
  params.Int32("batch", sequences_.batch);
  params.Int32("key_batch", Min(problem_.key.sizes[kBatch], INT32_MAX));
  params.Int32("key_batch_step", problem_.key_batch_step());
  params.Int32("page_keys", sequences_.page_keys);
  params.Int32("new_keys", NewKeys());
  params.Int32("piece_queries", piece_queries_);
  params.Int32("piece_keys", piece_keys_);
  params.Int32("last_queries_first", last_queries_first_ ? 1 : 0);
  params.Int32("most_decoded", decoding_.most_queries);
  params.Int32("fragment_rows", decoding_.fragment_rows);
  params.Int32("packed_heads", decoding_.packed_heads);
  params.Int32("wanted_splits", decoding_.splits);
  params.Int32("least_split_keys", decoding_.least_split_keys);
  const SymInt blocks = 2 * plan_.SmCount();
  const SymInt columns = Max(Min(sequences_.batch, blocks), 1);
  kernel.Launch({kLists + columns, blocks / columns}, kThreads);
  if (sequences_.new_key) LaunchAppend();
}

void SequenceIndex::LaunchAppend() {
  const Problem& p = problem_;
  const PlanTensor& new_key = *sequences_.new_key;
  Kernel kernel(plan_, "append_keys", "sequences/append_keys.cuh");
  kernel.Type("Element", p.dtype);
  kernel.Constant("kHeadDim", p.head_dim);
  kernel.Constant("kValueDim", p.value_dim);
  kernel.Flag("kHasValues", sequences_.new_value.has_value());
  DescribeSequences(p, kernel);
  kernel.View("new_key", new_key, p.head_dim);
  kernel.View("new_value", sequences_.new_value.value_or(new_key), p.value_dim);
  kernel.View("key", p.key, p.head_dim);
  kernel.View("value", p.value, p.value_dim);
  kernel.Heads("key_scale", p.key_scale);
  kernel.Heads("value_scale", p.value_scale);
  ParameterStruct& params = kernel.params();
  params.Int32("queries", p.queries);
  params.Int32("keys", p.keys);
  params.Int32("batch", p.batch);
  params.Int32("key_heads", p.key.sizes[kHead]);
  params.Int32("packed", sequences_.query.starts ? 1 : 0);
  params.Uint32("new_rows", new_key.sizes[kPosition]);
  params.Int32("new_keys", NewKeys());
  const SymInt rows = new_key.sizes[kBatch] * new_key.sizes[kPosition];
  kernel.Launch({Select(p.batch == 0, 0, rows)}, kThreads, 0, true);
}

}  // namespace kcd::attention
