// The runs of kRunKeys keys that a kernel for decoding visits for one head's queries. Each method
// is for a whole warp.
//
// Needs the generated Params and constants (decode.cc).

#pragma once

#include "kernels/attention/common/sequence.cuh"
#include "kernels/attention/masking/tile_map.cuh"

namespace kcd {

struct Run {
  int first_key;
  bool partial;
};

// Those in the block lists, or all if there are none.
template <class P>
class ListedRuns {
 public:
  ListedRuns(const P& params, const Sequence& sequence, int b, int h)
      : params_(params), b_(b), h_(h) {
    if constexpr (kHasLists) {
      partial_blocks_ = params.partial_list.SafeCount(b, h, 0, damaged_);
      count_ = (partial_blocks_ + params.full_list.SafeCount(b, h, 0, damaged_)) * kPerBlock;
    } else {
      count_ = (sequence.keys() + kRunKeys - 1) / kRunKeys;
    }
  }

  long long count() const { return count_; }
  // Whether the lists' counts, or an entry that was read, are out of range.
  bool damaged() const { return damaged_; }

  Run At(int index) {
    if constexpr (kHasLists) {
      const int entry = index / kPerBlock;
      const bool partial = entry < partial_blocks_;
      const int block = partial ? params_.partial_list.Index(b_, h_, 0, entry)
                                : params_.full_list.Index(b_, h_, 0, entry - partial_blocks_);
      if (block < 0 || block >= params_.key_blocks) {
        damaged_ = true;
        return {params_.keys, false};
      }
      return {block * kBlockKeys + index % kPerBlock * kRunKeys, partial};
    } else {
      return {index * kRunKeys, false};
    }
  }

 private:
  static constexpr int kPerBlock = kHasLists ? kBlockKeys / kRunKeys : 1;

  const P& params_;
  int b_;
  int h_;
  int partial_blocks_ = 0;
  int count_;
  bool damaged_ = false;
};

// Those in the first line of a tile map, whose tiles have kMapKeys keys.
template <class P>
class MappedRuns {
 public:
  MappedRuns(const P& params, const Sequence& sequence, int b, int h)
      : line_(params.map.Line(b, h, 0)) {
    const int tiles = (sequence.keys() + kTile - 1) / kTile;
    int visited = 0;
    bool faulty = false;
    for (int i = Lane(); i * 32 < tiles; i += 32) {
      visited += __popc(line_[i].visited());
      faulty |= line_[i].faulty() != 0;
    }
    count_ = __reduce_add_sync(kAllLanes, visited) * kPerTile;
    if (tiles != 0 && params.map.At(b, h, 0, tiles - 1).visited()) {
      count_ -= (tiles * kTile - sequence.keys()) / kRunKeys;
    }
    damaged_ = __any_sync(kAllLanes, faulty);
  }

  long long count() const { return count_; }
  // Whether the mask met a fault.
  bool damaged() const { return damaged_; }

  // It is quickest when `index` grows from call to call.
  Run At(int index) {
    const int wanted = index / kPerTile;
    if (wanted < passed_) {
      word_ = -1;
      rest_ = passed_ = 0;
    }
    while (wanted - passed_ >= __popc(rest_)) {
      passed_ += __popc(rest_);
      const MapWord word = line_[++word_];
      rest_ = word.visited();
      partial_ = word.partial;
    }
    for (; passed_ < wanted; ++passed_) rest_ &= rest_ - 1;
    const int bit = __ffs(rest_) - 1;
    return {(word_ * 32 + bit) * kTile + index % kPerTile * kRunKeys, (partial_ >> bit & 1) != 0};
  }

 private:
  static constexpr int kTile = kMapKeys != 0 ? kMapKeys : kRunKeys;
  static constexpr int kPerTile = kTile / kRunKeys;

  const MapWord* line_;
  int count_;
  bool damaged_;
  // The current word, its visited tiles that are not among the first `passed_`, and its partial
  // ones.
  int word_ = -1;
  unsigned rest_ = 0;
  unsigned partial_ = 0;
  int passed_ = 0;
};

template <class P>
auto RunsOf(const P& params, const Sequence& sequence, int b, int h) {
  if constexpr (kMapKeys != 0) {
    return MappedRuns<P>(params, sequence, b, h);
  } else {
    return ListedRuns<P>(params, sequence, b, h);
  }
}

}  // namespace kcd
