// The launches that start a plan with sequences: index_sequences.cuh and append_keys.cuh.

#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kernels/attention/common/sequences.h"

namespace kcd::attention {

// The planner's side of the struct of this name in sequence_tables.cuh.
struct PieceList {
  v1::Address pieces;
  v1::Address ranges;
  v1::Address count;
  SymInt capacity;
};

// Adds a PieceList to the kernel's Params, which is null without a list.
void Describe(Kernel& kernel, std::string_view name, const std::optional<PieceList>& list);

// A pass says which lists it needs and which results it has, and then calls Launch.
class SequenceIndex {
 public:
  // `problem` must have sequences, and outlive the object.
  SequenceIndex(const Problem& problem, PlanBuilder& plan);

  // Cuts the queries of each sequence that is not decoded into pieces of `size`.
  void CutQueries(int size, bool last_first);
  void CutKeys(int size);

  struct Decoding {
    // A sequence with at most this many queries is decoded.
    int most_queries;
    int fragment_rows;
    // So many heads share the rows of a fragment.
    SymInt packed_heads;
    // About how many splits of the keys to make, over all fragments of one pack of heads.
    SymInt splits;
    int least_split_keys;
    // Whether a sequence with a single split is finished without partial results.
    bool finishes_unsplit;
  };
  void Decode(const Decoding& decoding);

  // Each of these takes up to three results. Their rows outside the sequences become 0, or -inf in
  // one that has a number for each row.
  void FillQueryRows(const PlanTensor& result) { query_results_.push_back(result); }
  void FillKeyRows(const PlanTensor& result) { key_results_.push_back(result); }

  // Every kernel after these must wait for the one before it before it reads their tables.
  void Launch();

  const std::optional<PieceList>& query_pieces() const { return query_pieces_; }
  const std::optional<PieceList>& key_pieces() const { return key_pieces_; }
  // The queries that have partial results, and the splits that make those.
  const std::optional<PieceList>& combined_queries() const { return combined_queries_; }
  const PieceList& partial_splits() const { return partial_splits_ ? *partial_splits_ : *splits_; }
  const std::optional<PieceList>& splits() const { return splits_; }
  // An int that is 0 once the lists are made, for one kernel to count with.
  const v1::Address& counter() const { return counter_; }

  // Gives `kernel` the list `query_pieces` and the constant kPieceQueries.
  void DescribeQueryPieces(Kernel& kernel) const;

 private:
  PieceList NewList(SymInt capacity);
  void DescribeSide(Kernel& kernel, const PlanTensor& tensor, const Sequences::Side& side,
                    const std::vector<PlanTensor>& results);
  SymInt NewKeys() const;
  void LaunchAppend();

  const Problem& problem_;
  const Sequences& sequences_;
  PlanBuilder& plan_;
  v1::Address counter_;
  std::optional<PieceList> query_pieces_;
  std::optional<PieceList> key_pieces_;
  std::optional<PieceList> combined_queries_;
  std::optional<PieceList> splits_;
  std::optional<PieceList> partial_splits_;
  int piece_queries_ = 0;
  int piece_keys_ = 0;
  bool last_queries_first_ = false;
  Decoding decoding_ = {};
  std::vector<PlanTensor> query_results_;
  std::vector<PlanTensor> key_results_;
};

}  // namespace kcd::attention
