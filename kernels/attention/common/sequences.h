// A request's `sequences`, checked against its tensors.

#pragma once

#include <optional>

#include "kernels/attention/common/kernel.h"
#include "kernels/attention/common/named_operands.h"

namespace kcd::attention {

struct Sequences {
  // The queries, or the keys.
  struct Side {
    std::optional<PlanTensor> starts;
    std::optional<PlanTensor> lengths;
    // The rows of a batch entry, or those that a row of the page table has room for.
    SymInt rows;
    // No sequence is longer.
    SymInt most;
  };

  SymInt batch;
  Side query;
  Side key;
  std::optional<PlanTensor> key_entries;
  std::optional<PlanTensor> page_table;
  // 0 without a page table.
  int page_keys = 0;
  std::optional<PlanTensor> new_key;
  std::optional<PlanTensor> new_value;
  // One SequenceRecord (sequence_tables.cuh) for each sequence.
  v1::Address records;

  // Whether a sequence gets a new key for each of its queries.
  bool AppendsByQuery() const { return new_key && (query.starts || query.lengths); }
  // A bound on the sum of the sequences' lengths.
  SymInt MostRows(const Side& side) const {
    return side.starts ? Min(side.rows, batch * side.most) : batch * side.most;
  }
  // A bound on the number of pieces, if each sequence is cut into pieces of `size` rows.
  SymInt MostPieces(const Side& side, int size) const {
    return Min(batch * CeilDiv(side.most, size), (MostRows(side) + batch * (size - 1)) / size);
  }
};

// `problem` needs only its query, key and value, with their dtypes and head dims checked.
absl::StatusOr<Sequences> ReadSequences(const v1::Attention& request, const Problem& problem,
                                        NamedOperands& named, PlanBuilder& plan);

// Adds an IntTable (sequence_tables.cuh), which is null without a tensor.
void DescribeTable(std::string_view name, const std::optional<PlanTensor>& table,
                   ParameterStruct& params, PlanBuilder& plan);

// Gives `kernel` what sequence.cuh needs, except for `queries`, `keys` and the lists of pieces.
void DescribeSequences(const Extent& extent, Kernel& kernel);

}  // namespace kcd::attention
