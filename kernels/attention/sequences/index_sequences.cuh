// The first kernel of a launch whose sequences have lengths of their own. It checks the caller's
// tables, so that no later kernel has to, and writes those of sequence_tables.cuh.
//
// The first kLists blocks of the grid's first row each make a list of pieces. The other columns
// share out the sequences. They write the records, and fill the rows of the results that no other
// kernel will.
//
// Needs the generated Params, kThreads and kLists (index.cc).

#pragma once

#include "kernels/device/warp.cuh"

namespace kcd {

// The rows that a sequence has to itself, and how many of them it uses.
struct Room {
  int entry;
  int first;
  int size;
  int used;

  bool Fits(int most) const { return used >= 0 && used <= min(size, most); }
  Span span() const { return {entry, first, used}; }
};

struct Rooms {
  Room queries;
  Room keys;
  bool damaged;
};

inline Room RoomOf(const Side& side, int entry, int b) {
  Room room = {entry, 0, side.rows};
  if (side.starts.data != nullptr) {
    room = {0, side.starts.At(b)};
    room.size = side.starts.At(b + 1) - room.first;
  }
  room.used = side.lengths.data != nullptr ? side.lengths.At(b) : room.size;
  return room;
}

// The starts must be in order. It does not look at the page table.
inline Rooms RoomsOf(const Params& params, int b) {
  const bool has_entries = params.key_entries.data != nullptr;
  const int key_entry = has_entries ? params.key_entries.At(b) : b * params.key_batch_step;
  Rooms rooms = {RoomOf(params.query, b, b), RoomOf(params.key, key_entry, b)};
  rooms.damaged = !rooms.queries.Fits(params.query.most) || !rooms.keys.Fits(params.key.most) ||
                  (has_entries && (key_entry < 0 || key_entry >= params.key_batch));
  if (!rooms.damaged) {
    rooms.keys.used += params.new_keys < 0 ? rooms.queries.used : params.new_keys;
    rooms.damaged = !rooms.keys.Fits(params.key.most);
  }
  if (rooms.damaged) rooms.queries.used = rooms.keys.used = 0;
  return rooms;
}

// For the whole block.
inline bool IsDisordered(const Params& params) {
  bool found = false;
  const auto check = [&](const Side& side) {
    for (int b = threadIdx.x; side.starts.data != nullptr && b < params.batch; b += kThreads) {
      const int first = side.starts.At(b);
      const int end = side.starts.At(b + 1);
      found |= first < 0 || end < first || end > side.rows;
    }
  };
  check(params.query);
  check(params.key);
  return __syncthreads_or(found);
}

// For the whole block.
inline bool HasWrongPage(const Params& params, int b, int keys) {
  if (params.page_table.data == nullptr) return false;
  const int pages = (keys + params.page_keys - 1) / params.page_keys;
  bool found = false;
#pragma unroll 8
  for (int i = threadIdx.x; i < pages; i += kThreads) {
    const int page = params.page_table.At(b, i);
    found |= page < 0 || page >= params.key_batch;
  }
  return __syncthreads_or(found);
}

// `blocks` blocks fill rows from `first` up to `end` of all of a side's results.
inline void Fill(const Side& side, int entry, int first, int end, bool with_nan, unsigned block,
                 unsigned blocks) {
  if (first >= end) return;
#pragma unroll 1
  for (const Filled& result : side.results) {
    const unsigned word = with_nan ? ~0U : result.word;
    const long long count = static_cast<long long>(end - first) * side.heads * result.units;
    for (long long i = block * kThreads + threadIdx.x; i < count; i += blocks * kThreads) {
      const long long line = i / result.units;
      char* unit = result.data + entry * result.strides[0] + line % side.heads * result.strides[1] +
                   (first + line / side.heads) * result.strides[2] +
                   i % result.units * result.strides[3];
      if (result.unit_bytes == 16) {
        *reinterpret_cast<uint4*>(unit) = {word, word, word, word};
      } else if (result.unit_bytes == 4) {
        *reinterpret_cast<unsigned*>(unit) = word;
      } else {
        *reinterpret_cast<unsigned short*>(unit) = word;
      }
    }
  }
}

inline void WriteRecords(const Params& params, bool disordered) {
  const unsigned block = (blockIdx.x - kLists) * gridDim.y + blockIdx.y;
  const unsigned blocks = (gridDim.x - kLists) * gridDim.y;
  const auto fill_ends = [&](const Side& side) {
    const bool packed = side.starts.data != nullptr;
    for (int b = 0; disordered && b < (packed ? 1 : params.batch); ++b) {
      Fill(side, b, 0, side.rows, true, block, blocks);
    }
    if (disordered || !packed) return;
    const bool any = params.batch != 0;
    Fill(side, 0, 0, any ? side.starts.At(0) : 0, false, block, blocks);
    Fill(side, 0, any ? side.starts.At(params.batch) : 0, side.rows, false, block, blocks);
  };
  fill_ends(params.query);
  fill_ends(params.key);

  for (int b = blockIdx.x - kLists; b < params.batch; b += gridDim.x - kLists) {
    Rooms rooms = disordered ? Rooms{.damaged = true} : RoomsOf(params, b);
    if (HasWrongPage(params, b, rooms.keys.used)) {
      rooms.damaged = true;
      rooms.queries.used = rooms.keys.used = 0;
    }
    if (blockIdx.y == 0 && threadIdx.x == 0) {
      params.records[b] = {rooms.queries.span(), rooms.keys.span()};
      if (rooms.damaged) *params.fault = params.fault_code;
    }
    const auto fill_rest = [&](const Side& side, Room room) {
      Fill(side, room.entry, room.first + room.used, room.first + room.size, rooms.damaged,
           blockIdx.y, gridDim.y);
    };
    fill_rest(params.query, rooms.queries);
    fill_rest(params.key, rooms.keys);
  }
}

// How many pieces a sequence has, and about what each costs.
struct Cut {
  int count;
  int cost;
};

// For the whole block. It sorts the sequences into classes of cost, in no fixed order within one.
// A sequence's pieces go by index, from the last if `descending`.
template <class CutOf>
void WriteList(const PieceList& list, int batch, bool descending, CutOf cut_of) {
  constexpr int kClasses = 128;
  __shared__ unsigned counts[kClasses];
  __shared__ unsigned next[kClasses];
  // Four classes to a doubling.
  const auto class_of = [](int cost) {
    return kClasses - 1 - ((__float_as_uint(cost + 1.0F) - __float_as_uint(1)) >> 21);
  };
  if (threadIdx.x < kClasses) counts[threadIdx.x] = 0;
  __syncthreads();
  for (int b = threadIdx.x; b < batch; b += kThreads) {
    const Cut cut = cut_of(b);
    atomicAdd(&counts[class_of(cut.cost)], cut.count);
  }
  __syncthreads();
  if (threadIdx.x < kClasses) {
    unsigned before = 0;
#pragma unroll 32
    for (unsigned i = 0; i < kClasses; ++i) before += i < threadIdx.x ? counts[i] : 0;
    next[threadIdx.x] = before;
    if (threadIdx.x == kClasses - 1) *list.count = before + counts[threadIdx.x];
  }
  __syncthreads();
  for (int b = threadIdx.x; b < batch; b += kThreads) {
    const Cut cut = cut_of(b);
    const int first = atomicAdd(&next[class_of(cut.cost)], cut.count);
    list.ranges[b] = {first, cut.count};
    for (int i = 0; i < cut.count; ++i) {
      list.pieces[first + i] = {b, descending ? cut.count - 1 - i : i};
    }
  }
}

inline int Tiles(int length, int tile) { return (length + tile - 1) / tile; }

// How many of a sequence's queries the kernel for decoding takes: all or none.
inline int Decoded(const Params& params, const Rooms& rooms) {
  return rooms.queries.used <= params.most_decoded ? rooms.queries.used : 0;
}

inline int Fragments(const Params& params, const Rooms& rooms) {
  return Tiles(Decoded(params, rooms) * params.packed_heads, params.fragment_rows);
}

// For the whole block. Splits have at least this many keys, and fewer than twice as many, unless
// their sequence is shorter.
inline int KeysInASplit(const Params& params, int batch) {
  __shared__ unsigned long long all_keys;
  if (threadIdx.x == 0) all_keys = 0;
  __syncthreads();
  unsigned long long keys = 0;
  for (int b = threadIdx.x; b < batch; b += kThreads) {
    const Rooms rooms = RoomsOf(params, b);
    keys += 1ULL * Fragments(params, rooms) * rooms.keys.used;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) keys += __shfl_xor_sync(kAllLanes, keys, lanes);
  if (Lane() == 0) atomicAdd(&all_keys, keys);
  __syncthreads();
  const unsigned long long share = (all_keys + params.wanted_splits - 1) / params.wanted_splits;
  return max(static_cast<int>(min(share, 1ULL << 30)), params.least_split_keys);
}

// For the whole block. Only the first `batch` sequences have pieces.
inline void WriteOwnList(const Params& params, int batch) {
  const PieceList* lists[] = {&params.query_pieces, &params.key_pieces, &params.splits,
                              &params.partial_splits, &params.combined_queries};
  static_assert(sizeof lists == kLists * sizeof lists[0]);
  const PieceList* list = lists[0];
#pragma unroll
  for (int i = 1; i < kLists; ++i) list = blockIdx.x == i ? lists[i] : list;
  if (list->count == nullptr) return;
  const bool of_queries = list == &params.query_pieces;
  const bool of_keys = list == &params.key_pieces;
  const int split_keys = of_queries || of_keys ? 0 : KeysInASplit(params, batch);
  WriteList(*list, batch, of_queries && params.last_queries_first, [&](int b) -> Cut {
    const Rooms rooms = RoomsOf(params, b);
    const int queries = rooms.queries.used;
    const int keys = rooms.keys.used;
    if (of_queries) return {Tiles(queries - Decoded(params, rooms), params.piece_queries), keys};
    if (of_keys) return {Tiles(keys, params.piece_keys), queries};
    const int splits = max(keys / split_keys, 1);
    const bool is_combined = splits > 1 || params.partial_splits.count == nullptr;
    if (list != &params.splits && !is_combined) return {};
    if (list == &params.combined_queries) return {Decoded(params, rooms)};
    return {Fragments(params, rooms) * splits, keys / splits};
  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    index_sequences(const __grid_constant__ Params params) {
  StartNextKernel();
  const bool disordered = IsDisordered(params);
  if (blockIdx.x >= kLists) {
    WriteRecords(params, disordered);
  } else if (blockIdx.y == 0) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *params.work_counter = 0;
    WriteOwnList(params, disordered ? 0 : params.batch);
  }
}

}  // namespace kcd
