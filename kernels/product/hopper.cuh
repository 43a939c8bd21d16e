// A product of 16-bit matrices on Hopper, with any elementwise epilogue.
//
// One persistent block runs on each multiprocessor, and takes tiles of 128 rows in turn:
//
//   a producer thread     copies the operands to shared memory, 64 terms at a time
//   two warpgroups        multiply 64 rows each, and leave the rounded tile in shared memory
//   three more warps      run the epilogue on that, while the next tile is multiplied
//
// So the epilogue is an ordinary pointwise kernel, whose time hides behind the tensor cores'. The
// warpgroups take the steps that cannot hide: most of a block's last tile, and some of each if the
// epilogue is long. There can be no more warps, since ptxas lets no instruction name more registers
// than each thread starts with.
//
// A tile's two halves may come from different columns, or from two products of one left operand,
// as the gate and the value of SwiGLU do. Clusters that share their copies were measured to be no
// faster, so there are none.
//
// Needs the generated Params, epilogue and constants (product.cc).

#pragma once

#include "kernels/device/tma.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kTileRows = 128;
constexpr int kTerms = 64;
constexpr int kHalfColumns = kTileColumns / 2;
// Warps.
constexpr int kMultipliers = 8;
constexpr int kFinishers = 3;
constexpr int kWorkingWarps = kMultipliers + kFinishers;

// `kSize` rows or columns of an operand, and kTerms of its terms. A tile is `kTurned` if the terms
// do not lie along memory.
template <int kSize, bool kTurned>
struct OperandTile : SharedTile<kTurned ? kTerms : kSize, kTurned ? kSize : kTerms> {
  // Copies kCount of them, from `first` in the operand to `at` here.
  template <int kCount>
  void Load(const TensorMap& map, int batch, int first, int term, int at, Barrier& landed) {
#pragma unroll
    for (int done = 0; done < kCount; done += kTurned ? kPanelColumns : kCount) {
      LoadBox(this->Panel(0) + (at + done) * kTerms * sizeof(Element),
              {map, kTurned ? term : first, batch, 0}, kTurned ? first + done : term, landed);
    }
  }

  SharedOperand<OperandTile, kTurned> From(int first) const { return {*this, first}; }
};

struct Shared {
  // The epilogue reads it from the start of shared memory. The padding spreads rows over the banks.
  Element result[kTileRows][kResultPitch];
  OperandTile<kTileRows, kLeftIsTurned> left[kStages];
  OperandTile<kTileColumns, kRightIsTurned> right[kStages];
  Pipe<kStages> operands;
  Pipe<1> results;
};
static_assert(sizeof(Shared) == kSharedBytes);

struct Tile {
  int batch;
  // Counted in tiles.
  int row;
  int column;
};

// A block's tiles. Blocks that run together go down a band of rows and then across, so that they
// share both operands in the L2 cache.
class Tiles {
 public:
  explicit Tiles(const Params& params) : params_(params), number_(blockIdx.x) {}

  bool Exists() const { return number_ < params_.tiles; }
  bool IsLast() const { return number_ + gridDim.x >= params_.tiles; }
  // Those of the present tile's epilogue that the warpgroups take.
  int HelpedSteps() const { return IsLast() ? params_.helped_steps[1] : params_.helped_steps[0]; }
  void Next() { number_ += gridDim.x; }

  Tile Present() const {
    const unsigned in_matrix = params_.tile_rows * params_.tile_columns;
    const unsigned in_band = kBandRows * params_.tile_columns;
    const unsigned place = number_ % in_matrix;
    const unsigned top = place / in_band * kBandRows;
    const unsigned height = min(params_.tile_rows - top, kBandRows);
    return {static_cast<int>(number_ / in_matrix), static_cast<int>(top + place % in_band % height),
            static_cast<int>(place % in_band / height)};
  }

 private:
  const Params& params_;
  unsigned number_;
};

inline void Produce(const Params& params, Shared& shared) {
  unsigned use = 0;
  for (Tiles tiles(params); tiles.Exists(); tiles.Next()) {
    const Tile tile = tiles.Present();
    const unsigned start = tile.column * params.step;
    const int first_column = start + start / params.run * params.run;
    for (int term = 0; term < params.terms; term += kTerms, ++use) {
      const int stage = use % kStages;
      Barrier& landed = shared.operands.Claim(use);
      landed.ArriveExpecting(sizeof shared.left[0] + sizeof shared.right[0]);
      shared.left[stage].Load<kTileRows>(params.left, tile.batch * params.batch_steps[0],
                                         tile.row * kTileRows, term, 0, landed);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shared.right[stage].Load<kHalfColumns>(
            half == 0 ? params.right0 : params.right1, tile.batch * params.batch_steps[1],
            first_column + half * params.gap, term, half * kHalfColumns, landed);
      }
    }
  }
}

// For a whole warp, which is one of `sharers` that take the steps before `end` in turn.
inline void RunEpilogue(const Params& params, const Tile& tile, int first, int end, int sharers) {
#pragma unroll 1
  for (int step = first; step < end; step += sharers) {
    epilogue::Run(params.epilogue[0], {tile.batch, tile.row, tile.column, step});
  }
}

inline void Multiply(const Params& params, Shared& shared, int warp) {
  const int group = warp / 4;
  const auto release = [&](unsigned use) {
    if (Lane() == 0) shared.operands.Release(use);
  };
  // Were this left undefined, NVRTC 12.4 would serialise the products.
  float sums[kTileColumns / 2] = {};
  unsigned use = 0;
  unsigned done = 0;
  for (Tiles tiles(params); tiles.Exists(); tiles.Next(), ++done) {
#pragma unroll 1
    for (int term = 0; term < params.terms; term += kTerms, ++use) {
      const int stage = use % kStages;
      shared.operands.Await(use);
      StartProduct<Element, kTerms / 16, kTileColumns>(
          sums, shared.left[stage].From(group * kWarpgroupRows), shared.right[stage].From(0),
          term > 0);
      FinishProducts<1>();
      if (term > 0) release(use - 1);
    }
    FinishProducts<0>(sums);
    release(use - 1);

    Barrier& written = shared.results.Claim(done);
    const unsigned corner = SharedAddress(&shared.result[warp * 16 + Lane() % 16][Lane() / 16 * 8]);
#pragma unroll
    for (int i = 0; i < kTileColumns / 2; i += 8) {
      unsigned pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = Pack<Element>(sums[i + 2 * j], sums[i + 2 * j + 1]);
      StoreMatrices(corner + ColumnInLane(i) * sizeof(Element), pairs);
    }
    written.Arrive();
    if (const int helped = tiles.HelpedSteps(); helped > 0) {
      shared.results.Await(done);
      RunEpilogue(params, tiles.Present(), warp, helped, kMultipliers);
      // So the epilogue may have their registers.
#pragma unroll
      for (float& sum : sums) sum = 0;
    }
    shared.results.Release(done);
  }
}

inline void Finish(const Params& params, Shared& shared, int warp) {
  unsigned done = 0;
  for (Tiles tiles(params); tiles.Exists(); tiles.Next(), ++done) {
    const Tile tile = tiles.Present();
    shared.results.Await(done);
    RunEpilogue(params, tile, tiles.HelpedSteps() + warp - kMultipliers, kEpilogueSteps,
                kFinishers);
    shared.results.Release(done);
  }
}

// Every block has a tile.
extern "C" __global__ void __launch_bounds__((kWorkingWarps + 1) * 32, 1)
    kcd_product(const __grid_constant__ Params params) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    PrefetchMaps(params.left, params.right0, params.right1);
    shared.operands.Init(kMultipliers);
    shared.results.Init(kWorkingWarps * 32, kMultipliers * 32);
    FenceForAsyncUnits();
  }
  __syncthreads();
  OverlapLaunches();

  const int warp = WarpIndex();
  if (warp < kMultipliers) {
    Multiply(params, shared, warp);
  } else if (warp < kWorkingWarps) {
    Finish(params, shared, warp);
  } else if (Lane() == 0) {
    Produce(params, shared);
  }
}

}  // namespace kcd
