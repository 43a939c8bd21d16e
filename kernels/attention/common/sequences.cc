#include "kernels/attention/common/sequences.h"

#include <fmt/format.h>

namespace kcd::attention {
namespace {

constexpr int kRecordBytes = 32;

absl::Status CheckFields(const v1::Attention& request) {
  const v1::Sequences& fields = request.sequences();
  const bool paged = !fields.page_table().empty();
  const bool entered = !fields.key_entries().empty();
  const bool appends = !fields.new_key().empty();
  if (request.has_block_mask()) {
    return InvalidArgument(
        "attention.block_mask cannot go with `sequences`; give only the mask_mod, whose empty "
        "blocks are skipped");
  }
  if ((paged && entered) || ((paged || entered) && !fields.key_starts().empty())) {
    return InvalidArgument(
        "attention.sequences: key_starts, key_entries and page_table each say where the keys are; "
        "set only one");
  }
  const bool needs_values = appends && request.value_columns() == 0;
  if (needs_values == fields.new_value().empty() || (appends && fields.key_lengths().empty())) {
    return InvalidArgument(
        "attention.sequences: to append, set new_key and key_lengths, and new_value exactly if "
        "there is a tensor `value`");
  }
  if (request.backward() && (paged || entered || appends)) {
    return InvalidArgument(
        "attention.sequences: the backward pass takes no page_table, key_entries or new keys; pack "
        "the keys, with key_starts");
  }
  return absl::OkStatus();
}

absl::Status ReadTables(const v1::Sequences& fields, const Problem& p, NamedOperands& named,
                        Sequences& s) {
  const NamedOperands::Form starts = {DType::kInt32, 1, "[batch + 1]"};
  const NamedOperands::Form each = {DType::kInt32, 1, "[batch]"};
  const NamedOperands::Form rows = {p.dtype, 4, "[batch, heads, length, head dim]"};
  const auto read = [&](std::string_view field, const std::string& name, NamedOperands::Form form) {
    return named.Tensor(fmt::format("sequences.{}", field), name, form);
  };
  KCD_ASSIGN_OR_RETURN(s.query.starts, read("query_starts", fields.query_starts(), starts));
  KCD_ASSIGN_OR_RETURN(s.query.lengths, read("query_lengths", fields.query_lengths(), each));
  KCD_ASSIGN_OR_RETURN(s.key.starts, read("key_starts", fields.key_starts(), starts));
  KCD_ASSIGN_OR_RETURN(s.key.lengths, read("key_lengths", fields.key_lengths(), each));
  KCD_ASSIGN_OR_RETURN(s.key_entries, read("key_entries", fields.key_entries(), each));
  KCD_ASSIGN_OR_RETURN(s.page_table, read("page_table", fields.page_table(),
                                          {DType::kInt32, 2, "[batch, pages of a sequence]"}));
  KCD_ASSIGN_OR_RETURN(s.new_key, read("new_key", fields.new_key(), rows));
  KCD_ASSIGN_OR_RETURN(s.new_value, read("new_value", fields.new_value(), rows));
  return absl::OkStatus();
}

absl::Status RequirePacked(const PlanTensor& starts, const PlanTensor& tensor, PlanBuilder& plan) {
  KCD_RETURN_IF_ERROR(
      plan.Require(starts.sizes[0] >= 1,
                   fmt::format("`{}` is empty; give it one more element than there are sequences",
                               starts.name)));
  return plan.Require(
      tensor.sizes[kBatch] == 1,
      fmt::format("`{}` has a batch of {{}}, but `{}` packs its sequences into one; "
                  "make it [1, heads, all positions, head dim]",
                  tensor.name, starts.name),
      {tensor.sizes[kBatch]});
}

absl::Status RequireOneBatch(const Sequences& s, const Problem& p, bool backward,
                             PlanBuilder& plan) {
  const auto require = [&](const PlanTensor& tensor, SymInt count, SymBool excused = false) {
    return plan.Require(count == s.batch || excused,
                        fmt::format("`{}` is for {{}} sequences, but `{}` is for {{}}; make them "
                                    "agree",
                                    tensor.name, s.query.starts.value_or(p.query).name),
                        {count, s.batch});
  };
  for (const auto& table : {s.query.lengths, s.key.lengths, s.key_entries, s.page_table}) {
    if (table) KCD_RETURN_IF_ERROR(require(*table, table->sizes[0]));
  }
  if (s.query.starts) KCD_RETURN_IF_ERROR(RequirePacked(*s.query.starts, p.query, plan));
  if (s.key.starts) {
    KCD_RETURN_IF_ERROR(RequirePacked(*s.key.starts, p.key, plan));
    return require(*s.key.starts, s.key.starts->sizes[0] - 1);
  }
  if (s.key_entries || s.page_table) return absl::OkStatus();
  const SymBool may_share = !backward && !s.new_key;
  return require(p.key, p.key.sizes[kBatch], p.key.sizes[kBatch] == 1 && may_share);
}

absl::Status ReadPages(const Problem& p, Sequences& s, PlanBuilder& plan) {
  const SymInt size = p.key.sizes[kPosition];
  KCD_RETURN_IF_ERROR(plan.Require(
      size % 16 == 0 && size >= 16 && p.key.sizes[kBatch] >= 1,
      fmt::format("`key` has {{}} pages of {{}} keys; with `{}` it needs at least one, and their "
                  "size must be a multiple of 16",
                  s.page_table->name),
      {p.key.sizes[kBatch], size}));
  s.page_keys = static_cast<int>(size.Specialise());
  s.key.rows = Min(s.page_table->sizes[1], kMaxLength / s.page_keys) * s.page_keys;
  return absl::OkStatus();
}

absl::Status RequireNewRowsFit(const Sequences& s, const PlanTensor& rows, const PlanTensor& cache,
                               const Problem& p, PlanBuilder& plan) {
  const SymInt count = (s.AppendsByQuery() ? p.query : *s.new_key).sizes[kPosition];
  const std::vector<SymInt>& sizes = rows.sizes;
  return plan.Require(
      sizes[kBatch] == p.query.sizes[kBatch] && sizes[kHead] == cache.sizes[kHead] &&
          sizes[kPosition] == count && sizes[kFeature] == cache.sizes[kFeature] &&
          sizes[kBatch] * count <= kMaxLength,
      fmt::format("`{}` has a batch of {{}}, {{}} heads, length {{}} and head dim {{}}; make those "
                  "{{}}, {{}}, {{}} and {{}}",
                  rows.name),
      {sizes[0], sizes[1], sizes[2], sizes[3], p.query.sizes[kBatch], cache.sizes[kHead], count,
       cache.sizes[kFeature]});
}

}  // namespace

absl::StatusOr<Sequences> ReadSequences(const v1::Attention& request, const Problem& p,
                                        NamedOperands& named, PlanBuilder& plan) {
  KCD_RETURN_IF_ERROR(CheckFields(request));
  const v1::Sequences& fields = request.sequences();
  Sequences s;
  KCD_RETURN_IF_ERROR(ReadTables(fields, p, named, s));
  s.batch = s.query.starts ? Max(s.query.starts->sizes[0] - 1, 0) : p.query.sizes[kBatch];
  KCD_RETURN_IF_ERROR(RequireOneBatch(s, p, request.backward(), plan));
  s.query.rows = p.query.sizes[kPosition];
  s.key.rows = p.key.sizes[kPosition];
  const SymInt longest = Max(s.query.rows, s.key.rows);
  KCD_RETURN_IF_ERROR(
      plan.Require(longest <= kMaxLength,
                   fmt::format("a length of {{}} is past the limit of {}", kMaxLength), {longest}));
  if (s.page_table) KCD_RETURN_IF_ERROR(ReadPages(p, s, plan));
  KCD_ASSIGN_OR_RETURN(const std::optional<SymInt> max_queries,
                       named.Integer("sequences.max_queries", fields.max_queries()));
  KCD_ASSIGN_OR_RETURN(const std::optional<SymInt> max_keys,
                       named.Integer("sequences.max_keys", fields.max_keys()));
  s.query.most = max_queries ? Min(Max(*max_queries, 0), s.query.rows) : s.query.rows;
  s.key.most = max_keys ? Min(Max(*max_keys, 0), s.key.rows) : s.key.rows;
  if (s.new_key) {
    KCD_RETURN_IF_ERROR(RequireNewRowsFit(s, *s.new_key, p.key, p, plan));
    plan.WriteInPlace(p.key);
  }
  if (s.new_value) {
    KCD_RETURN_IF_ERROR(RequireNewRowsFit(s, *s.new_value, p.value, p, plan));
    plan.WriteInPlace(p.value);
  }
  s.records = plan.Workspace(s.batch * kRecordBytes);
  return s;
}

void DescribeTable(std::string_view name, const std::optional<PlanTensor>& table,
                   ParameterStruct& params, PlanBuilder& plan) {
  std::vector<SymInt> strides = table ? table->strides : std::vector<SymInt>();
  strides.resize(2);
  ParameterStruct fields(plan, "IntTable");
  fields.Pointer("const int*", "data",
                 table ? std::optional(plan.AddressOf(*table)) : std::nullopt);
  fields.Array("long long", "strides", 8, strides);
  params.Struct(name, fields);
}

void DescribeSequences(const Extent& extent, Kernel& kernel) {
  const Sequences* sequences = extent.sequences.get();
  kernel.Flag("kHasSequences", sequences != nullptr);
  kernel.Constant("kPageKeys", sequences != nullptr ? sequences->page_keys : 0);
  if (sequences == nullptr) return;
  kernel.Include("attention/common/sequence_tables.cuh");
  kernel.params().Pointer("const SequenceRecord*", "sequences", sequences->records);
  if (sequences->page_table) {
    DescribeTable("page_table", sequences->page_table, kernel.params(), kernel.plan());
  }
}

}  // namespace kcd::attention
