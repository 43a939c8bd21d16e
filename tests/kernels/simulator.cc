#include "tests/kernels/simulator.h"

#include <ucontext.h>

#include <array>
#include <memory>
#include <vector>

namespace kcd::test {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;

// The threads of one block at a time, as coroutines.
class Block {
 public:
  Block(const ThreadBody& body, const Grid& grid)
      : body_(body),
        threads_(grid.threads),
        warps_(grid.threads / kWarp),
        stacks_(std::make_unique_for_overwrite<char[]>(grid.threads * kStackBytes)) {
    machine_ = {
        .grid = grid.blocks,
        .synchronise = [] { current->Wait(current->barrier_, current->threads_.size()); },
        .shuffle = [](unsigned long long bits, int lane) { return current->Shuffle(bits, lane); }};
  }

  // False if it cannot end.
  bool Run(Dim3 place) {
    current = this;
    machine_.block = place;
    for (size_t i = 0; i < threads_.size(); ++i) {
      Thread& thread = threads_[i];
      getcontext(&thread.context);
      thread.context.uc_stack = {.ss_sp = &stacks_[i * kStackBytes], .ss_size = kStackBytes};
      thread.context.uc_link = &scheduler_;
      thread.ended = false;
      makecontext(&thread.context, Start, 0);
    }
    for (size_t ended = 0; ended < threads_.size();) {
      const size_t before = events_;
      for (unsigned i = 0; i < threads_.size(); ++i) {
        if (threads_[i].ended) continue;
        machine_.thread.x = i;
        swapcontext(&scheduler_, &threads_[i].context);
        ended += threads_[i].ended;
      }
      if (events_ == before) return false;
    }
    return true;
  }

 private:
  struct Thread {
    ucontext_t context{};
    bool ended = false;
  };
  struct Barrier {
    size_t arrived = 0;
    size_t round = 0;
  };
  struct Warp {
    Barrier barrier;
    // A lane can be one shuffle ahead of another, and no more.
    std::array<std::array<unsigned long long, kWarp>, 2> bits{};
  };

  static void Start() {
    current->body_(current->machine_);
    current->threads_[current->machine_.thread.x].ended = true;
    ++current->events_;
  }

  void Wait(Barrier& barrier, size_t count) {
    ++events_;
    const size_t round = barrier.round;
    if (++barrier.arrived == count) barrier = {.round = round + 1};
    while (barrier.round == round) swapcontext(&threads_[machine_.thread.x].context, &scheduler_);
  }

  unsigned long long Shuffle(unsigned long long bits, int from) {
    const unsigned lane = machine_.thread.x % kWarp;
    Warp& warp = warps_[machine_.thread.x / kWarp];
    auto& passed = warp.bits[warp.barrier.round % 2];
    passed[lane] = bits;
    Wait(warp.barrier, kWarp);
    return passed.at(from);
  }

  static inline thread_local Block* current = nullptr;

  const ThreadBody& body_;
  Machine machine_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::unique_ptr<char[]> stacks_;
  Barrier barrier_;
  ucontext_t scheduler_{};
  // Arrivals and ends, so far.
  size_t events_ = 0;
};

}  // namespace

absl::Status Simulate(const ThreadBody& body, const Grid& grid) {
  Block block(body, grid);
  for (Dim3 at; at.y < grid.blocks.y; ++at.y) {
    for (at.x = grid.first; at.x < grid.blocks.x; ++at.x) {
      if (grid.cooperative) {
        if (block.Run(at)) continue;
        return FailedPrecondition("the threads of block ({}, {}) wait for ever", at.x, at.y);
      }
      Machine machine{.block = at, .grid = grid.blocks};
      for (; machine.thread.x < grid.threads; ++machine.thread.x) body(machine);
    }
  }
  return absl::OkStatus();
}

}  // namespace kcd::test
