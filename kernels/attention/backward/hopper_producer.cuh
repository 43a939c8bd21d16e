// The shared memory of Hopper's backward kernel (hopper.cuh), the producer thread that fills it,
// and the loop of the epilogue warps.
//
// Needs the generated Params, Captures, mods and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/epilogue.cuh"
#include "kernels/attention/backward/key_rows.cuh"
#include "kernels/attention/mods/table_tile.cuh"
#include "kernels/device/wgmma.cuh"

namespace kcd {

constexpr int kConsumerWarps = 8;
// Those that compute dQ are the consumers, or with kSumsApart four more.
constexpr int kSummingWarps = kSumsApart ? 4 : kConsumerWarps;
constexpr int kWorkingWarps = kConsumerWarps + (kSumsApart ? kSummingWarps : 0);
// A step is written a step before it is sent, and is read in the step after its own.
constexpr int kStepSlots = 8;
static_assert(kStages + 3 < kStepSlots);

using KeyTile = SharedTile<kTileKeys, kKeyColumns>;
using ValueTile = SharedTile<kTileKeys, kValueColumns>;
using QueryTile = SharedTile<kTileQueries, kKeyColumns>;
using GradOutTile = SharedTile<kTileQueries, kValueColumns>;
using Staging = SharedTile<16, kStagingColumns>;

// What the producer announces of a tile of keys.
struct Job {
  // A rank of -1 ends the work.
  Work work;
  KeyShare keys;
  // Its FirstRowOf.
  int first_row;
  bool has_steps;
};

struct Shared {
  KeyTile key[kKeyStages];
  ValueTile value;
  QueryTile query[kStages];
  GradOutTile grad_out[kStages];
  // dS is double-buffered, since one warpgroup may write the next while the other still reads the
  // last.
  SharedTile<kTileKeys, kTileQueries> grad_scores[2];
  // Each warp's dK and dV pass through here, and with kStagesSums its shares of dQ.
  Staging staging[kWorkingWarps];
  TableTiles<kStages, kTileQueries, kTileKeys> table;
  QueryTerms terms[kStages][kTileQueries / 2];
  float shifts[kStages][kTileQueries];
  Step steps[kStepSlots];
  Pipe<kStages> pipe;
  Job jobs[2];
  Pipe<2> job_pipe;
  // Opens when all of a tile's shares of dQ have arrived in the sums.
  Barrier summed[2];
  Pipe<kKeyStages> key_pipe;
  Pipe<1> value_pipe;
  // For `grad_scores`, with kSumsApart.
  Pipe<2> scores_pipe;
};
static_assert(sizeof(Shared) == kSharedBytes);

// Calls `take(tile)` for each job, counting from 0. Each thread that reads `job_pipe` calls it.
template <class Take>
void ForJobs(Shared& shared, Take take) {
  for (unsigned tile = 0;; ++tile) {
    shared.job_pipe.Await(tile);
    if (Uniform(shared.jobs[tile % 2].work.rank) < 0) return;
    take(tile);
    shared.job_pipe.Release(tile);
  }
}

inline long long RowOfStep(const Params& params, const Job& job, const Step& step) {
  return RowOfSums(params, kHasSequences ? job.first_row : 0, step.b, step.h, step.first_query);
}

// Loads one step's tiles for the consumers.
inline void SendStep(const Params& params, const Captures& captures, Shared& shared, const Job& job,
                     unsigned use) {
  const int stage = use % kStages;
  Step& step = shared.steps[use % kStepSlots];
  const auto& sums = params.query_sums;
  const long long row = RowOfStep(params, job, step);
  if constexpr (kDeterministic) step.turn = TurnOf(params, step, job.keys.tile);
  step.shifted = kWeighEveryRow || sums.IsShifted<kTileQueries>(row);
  Barrier& landed = shared.pipe.Claim(use);
  shared.table.Load(params, captures, stage, step.b, step.h, step.first_query,
                    job.keys.tile * kTileKeys, landed);
  const int shift_bytes = step.shifted ? sizeof shared.shifts[0] : 0;
  landed.ArriveExpecting(QueryTile::kBytes + GradOutTile::kBytes + sizeof shared.terms[0] +
                         shift_bytes);
  const RowRange queries = Sequence(params, step.b).Queries(step.h, step.first_query);
  LoadTile(shared.query[stage], BoxOf(params.query, queries), landed);
  LoadTile(shared.grad_out[stage], BoxOf(params.grad_out, queries), landed);
  LoadBytes(shared.terms[stage], sums.terms + row / 2, sizeof shared.terms[0], landed);
  if (step.shifted) LoadBytes(shared.shifts[stage], sums.shifts + row, shift_bytes, landed);
}

// The producer takes the next tile of keys while the consumers are at the last steps of the one
// before.
inline void RunProducer(const Params& params, const Captures& captures, Shared& shared) {
  constexpr bool kTakesHeads = kSeesAllKeys && kSumsApart;
  const unsigned at_once = kTakesHeads ? params.tiles_of_ticket : 1;
  unsigned use = 0;
  for (unsigned tile = 0, ticket = 0;; ++tile) {
    ticket = tile % at_once == 0 ? atomicAdd(params.query_sums.tickets, at_once) : ticket + 1;
    Barrier& announced = shared.job_pipe.Claim(tile);
    Job& job = shared.jobs[tile % 2];
    if (ticket >= params.order.tiles) {
      job.work.rank = -1;
      announced.Arrive();
      return;
    }
    job.work = params.order.At(ticket);
    job.keys = KeyShareOf<kTileKeys>(params, job.work);
    if constexpr (kHasSequences) job.first_row = FirstRowOf(params, job.keys.b);
    QueryWalk walk(params, job.keys);
    // Steps wait in shared memory, to spare registers.
    const auto find_step = [&](unsigned use) {
      return (shared.steps[use % kStepSlots] = walk.Next()).first_query >= 0;
    };
    bool more = job.has_steps = find_step(use);
    announced.Arrive();

    const auto box = [&](const auto& map) {
      return BoxOf(map, Sequence(params, job.keys.b).Keys(job.keys.h, job.keys.tile * kTileKeys));
    };
    const auto load = [&]<class Tile>(Tile& to, const auto& map, Barrier& landed) {
      landed.ArriveExpecting(Tile::kBytes);
      LoadTile(to, box(map), landed);
    };
    if (more) {
      PrefetchTile<KeyTile>(box(params.key));
      PrefetchTile<ValueTile>(box(params.value));
    }
    // Even a tile that adds nothing must wait, since its Report lets the sums be converted.
    if constexpr (kHasEpilogue) Epilogue(params, job.work).AwaitCleared();
    if (!more) {
      shared.key_pipe.Claim(tile).Arrive();
      shared.value_pipe.Claim(tile).Arrive();
    }
    for (bool first = true; more; first = false) {
      more = find_step(use + 1);
      shared.steps[use % kStepSlots].last = !more;
      SendStep(params, captures, shared, job, use++);
      if (!first) continue;
      load(shared.key[tile % kKeyStages], params.key, shared.key_pipe.Claim(tile));
      load(shared.value, params.value, shared.value_pipe.Claim(tile));
    }
  }
}

inline void RunEpilogue(const Params& params, Shared& shared, int warp) {
  for (unsigned tile = 0;; ++tile) {
    shared.job_pipe.Await(tile);
    const Work work = shared.jobs[tile % 2].work;
    if (work.rank < 0) return;
    const Epilogue epilogue(params, work);
    if constexpr (kHasEpilogue) {
      epilogue.Clear(warp);
      epilogue.Convert(warp);
    }
    shared.summed[tile % 2].Wait(tile / 2 % 2);
    shared.job_pipe.Release(tile);
    epilogue.Report();
  }
}

}  // namespace kcd
