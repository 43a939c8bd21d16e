#include "kernels/reference/attention_sequences.h"

#include <algorithm>

namespace kcd::reference {

std::optional<SequenceLayout> SequenceLayout::Read(const Evidence& evidence) {
  const v1::Sequences& fields = evidence.request.attention().sequences();
  const auto sizes = [&](const std::string& name) { return evidence.inputs.at(name).sizes; };
  const auto at = [&](const std::string& name, int64_t b, int64_t otherwise) {
    return name.empty() ? otherwise : evidence.inputs.at(name).At(std::array{b}).i;
  };
  const std::vector<int64_t> query = sizes("query"), key = sizes("key");
  SequenceLayout layout;
  layout.packed_queries_ = !fields.query_starts().empty();
  layout.packed_keys_ = !fields.key_starts().empty();
  int64_t key_rows = key[2];
  if (!fields.page_table().empty()) {
    layout.page_table_ = &evidence.inputs.at(fields.page_table());
    layout.page_keys_ = key[2];
    key_rows *= layout.page_table_->sizes[1];
  }

  bool fits = true;
  const auto span_of = [&](int64_t b, Span whole, const std::string& starts,
                           const std::string& lengths, const std::string& most, int64_t added) {
    const int64_t first = at(starts, b, 0), end = at(starts, b + 1, whole.length);
    const int64_t used = at(lengths, b, end - first);
    const auto bound = evidence.scalars.find(most);
    fits &= first >= 0 && end <= whole.length && used >= 0 && used + added <= end - first &&
            (bound == evidence.scalars.end() || used + added <= bound->second.i);
    return Span{starts.empty() ? whole.entry : 0, first, used + added};
  };
  const int64_t batch = layout.packed_queries_ ? sizes(fields.query_starts())[0] - 1 : query[0];
  for (int64_t b = 0; b < batch && fits; ++b) {
    Sequence& own = layout.sequences_.emplace_back();
    own.queries = span_of(b, {b, 0, query[2]}, fields.query_starts(), fields.query_lengths(),
                          fields.max_queries(), 0);
    if (!fields.new_key().empty()) {
      const bool by_query = layout.packed_queries_ || !fields.query_lengths().empty();
      own.new_keys = by_query ? own.queries.length : sizes(fields.new_key())[2];
    }
    own.keys = span_of(b, {at(fields.key_entries(), b, key[0] == 1 ? 0 : b), 0, key_rows},
                       fields.key_starts(), fields.key_lengths(), fields.max_keys(), own.new_keys);
    for (int64_t first = 0; fits && first < own.keys.length; first += key[2]) {
      const int64_t entry = layout.RowOfKey({b, 0, first})[0];
      fits = entry >= 0 && entry < key[0];
    }
  }
  return fits ? std::optional(std::move(layout)) : std::nullopt;
}

std::optional<Position> SequenceLayout::PlaceIn(Span Sequence::* side, bool packed,
                                                Position row) const {
  int64_t b = row[0];
  if (packed) {
    const auto has_begun = [&](const Sequence& each) { return (each.*side).first <= row[2]; };
    b = std::ranges::partition_point(sequences_, has_begun) - sequences_.begin() - 1;
  }
  if (b < 0 || b >= batch()) return std::nullopt;
  const Span& span = sequences_[b].*side;
  if (row[2] - span.first >= span.length) return std::nullopt;
  return Position{b, row[1], row[2] - span.first};
}

std::optional<Position> SequenceLayout::PlaceOfQuery(Position row) const {
  return PlaceIn(&Sequence::queries, packed_queries_, row);
}

std::optional<Position> SequenceLayout::PlaceOfKey(Position row) const {
  return PlaceIn(&Sequence::keys, packed_keys_, row);
}

Position SequenceLayout::RowOfQuery(Position place) const {
  const Span& span = sequences_[place[0]].queries;
  return {span.entry, place[1], span.first + place[2]};
}

Position SequenceLayout::RowOfKey(Position place) const {
  const auto [b, h, key] = place;
  if (page_table_ != nullptr) {
    return {page_table_->At(std::array{b, key / page_keys_}).i, h, key % page_keys_};
  }
  return {sequences_[b].keys.entry, h, sequences_[b].keys.first + key};
}

}  // namespace kcd::reference
