// Loads tiles of paged keys, or of their values, for Hopper's forward kernel.
//
// A tile may have eight pages, each with a look-up and an address to work out. That is too much for
// the producer's one thread, so it hands each tile to a spare warp, whose lanes take a box each.
//
// Needs the generated Params and constants (hopper.cc).

#pragma once

#include "kernels/attention/common/sequence.cuh"
#include "kernels/device/tma.cuh"

namespace kcd {

// Where a tile of keys or of values starts. A blank step's `key` is negative.
struct KeyPlace {
  int key;
  int h;
  int b;
};

// It lies in shared memory. The producer gives one order for each use of the tiles' Pipe, once it
// has claimed that use.
class PageLoader {
 public:
  void Init() { pipe_.Init(32); }

  void Order(unsigned use, KeyPlace place, Barrier& landed) {
    Send(use, {place, landed.address()});
  }
  void Stop(unsigned use) { Send(use, {}); }

  // For a whole warp. Returns at Stop.
  template <class Tile, class Map>
  void Run(const Params& params, const Map& map, Tile (&tiles)[kStages]) {
    for (unsigned use = 0;; ++use) {
      pipe_.Await(use);
      const auto [place, address] = order_;
      pipe_.Release(use);
      if (address == 0) return;
      Barrier& landed = *static_cast<Barrier*>(__cvta_shared_to_generic(address));
      if (Lane() == 0) landed.ArriveExpecting(place.key < 0 ? 0 : Tile::kBytes);
      __syncwarp();
      const int row = Lane() * kBoxKeys;
      if (place.key >= 0 && row < Tile::kRows) {
        const RowRange rows = Sequence(params, place.b).Keys(place.h, place.key + row);
        LoadTile(tiles[use % kStages], BoxOf(map, rows), landed, row);
      }
    }
  }

 private:
  struct Entry {
    KeyPlace place;
    // A Barrier's address.
    unsigned landed;
  };

  void Send(unsigned use, Entry order) {
    Barrier& sent = pipe_.Claim(use);
    order_ = order;
    sent.Arrive();
  }

  Entry order_;
  Pipe<1> pipe_;
};

}  // namespace kcd
