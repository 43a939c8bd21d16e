// The kernel IR: what one thread of a fused kernel does, for any target.
//
// Scalar work is the pure nodes of an expr::Graph. All else is a Statement. Each variable of the
// graph is defined by one statement, and is in scope from there to the end of that statement's
// block. A renderer computes a node where a statement first uses it.

#pragma once

#include <cstdint>
#include <set>
#include <variant>
#include <vector>

#include "kernels/expr/graph.h"
#include "kernels/plan/captures.h"

namespace kcd::ir {

using expr::NodeId;

enum class Space : uint8_t {
  // The thread's own. On a GPU, every index must be a constant once loops are unrolled.
  kPrivate,
  // The same, but held as 32-bit words. Only a Move fills it, and only a Read takes an element
  // out, so no load waits for the one before it to be unpacked.
  kPacked,
  // The block's.
  kShared,
  // A tensor, the workspace or the fault word.
  kGlobal,
};

struct Buffer {
  Space space = Space::kPrivate;
  DType dtype = DType::kFloat32;
  // The elements of a private or packed buffer, which start as 0 if `zeroed`.
  int count = 0;
  bool zeroed = false;
  // Where a shared buffer starts in the block's shared memory, in bytes.
  int offset = 0;
  // Where a global buffer starts.
  v1::Address address;
};

// Element number `index + displacement` of a buffer. A displacement is a constant once loops are
// unrolled, so accesses that differ only in it share an address register.
struct Place {
  int buffer = -1;
  NodeId index = -1;
  NodeId displacement = -1;
};

// What scalar operations cannot say. Arguments are in brackets, with places first.
enum class Intrinsic : uint8_t {
  // These are pure.
  kThread,
  // The block's place in the grid's first and second dimensions.
  kBlock,
  kPart,
  // (n) Number n of those that the kernel's caller gives: on the host, the int64s of the launch's
  // second parameter, and in a product's epilogue, int32s.
  kArgument,
  // (n, multiplier, shift) gives (n * multiplier / 2^32 + n) >> shift, all unsigned.
  kQuotient,
  // (x) The two factors of a normal float: one from 1 to 2 in magnitude, and the int32 exponent of
  // the other. Any other float is its own fraction, with exponent 0.
  kFraction,
  kExponent,
  // (x, n) gives x * 2^n, where 2^n is a normal float.
  kScale,

  // All the threads of a block, or for a shuffle all those of a warp, must reach these together.
  kBarrier,
  // (value, lane) gives the value of that lane.
  kShuffle,
  // (value, mask) gives that of the lane whose number differs from this one's by `mask`.
  kShuffleXor,

  // (place, value) On the host, only one block may change a buffer with these.
  kAtomicAdd,
  kAtomicMax,
  // (fault word, faults) stores the number of the lowest bit that is set, from 1, if any is.
  kReportFaults,
  // (place) hides what a private element of 2 bytes holds, so that the compiler uses it no earlier.
  kConceal,
  // (to, from, stride, width, lines) On the host, fills a private buffer with lines of `width`
  // elements that lie `stride` apart, where each line starts one element after the last.
  kTranspose,
  // Lets the next launch start, and waits for the one before (kernels/device/launch.cuh).
  kOverlapLaunches,

  // The steps of kernels/device/mailbox.cuh, which passes values among a cluster's blocks.
  kOpenMailbox,  // (mailbox, bytes)
  kAnnounceMailboxes,
  kAwaitMailboxes,
  kSend,          // (letter, mailbox, value, block)
  kAwaitLetters,  // (mailbox)
};

struct Statement;
using Block = std::vector<Statement>;

// Computes the nodes here, though they are used only later.
struct Let {
  std::vector<NodeId> nodes;
};
// Starts the life of a private or packed buffer, which lasts to the end of the block.
struct Declare {
  int buffer = -1;
};
struct Read {
  NodeId result = -1;
  Place from;
};
// The value has the buffer's dtype.
struct Write {
  Place to;
  NodeId value = -1;
};
// One access of 4, 8 or 16 bytes, which is aligned to its size. It loads a packed buffer from
// shared or global memory, or stores a packed or private one there. A private buffer's floats are
// rounded to the memory's dtype on the way.
struct Move {
  enum class Kind : uint8_t {
    kPlain,
    // A load of something that the caches need not keep.
    kLastUse,
    // A store that adds each element atomically.
    kAdd,
  };
  Place to;
  Place from;
  int count = 0;
  Kind kind = Kind::kPlain;
};
// On the host, applies a float operation to `count` elements of private buffers, in place in the
// first (kernels/host/bulk.cuh).
struct Map {
  expr::Op op;
  NodeId count = -1;
  std::vector<Place> operands;
};
struct Call {
  // -1 if there is none.
  NodeId result = -1;
  Intrinsic intrinsic;
  std::vector<Place> places;
  std::vector<NodeId> args;
};
// For `counter` from `start`, in steps of `step`, while it is below `end`.
struct Loop {
  enum class Kind : uint8_t {
    kSerial,
    // The bounds are constants.
    kUnrolled,
    // No trip reads what another writes, so trips may overlap: in a CPU's vectors, or as loads in
    // flight on a GPU. They may still fold into one element of a private buffer.
    kOverlapped,
  };
  Kind kind = Kind::kSerial;
  NodeId counter = -1;
  NodeId start = -1;
  NodeId end = -1;
  NodeId step = -1;
  Block body;
};
struct If {
  NodeId condition = -1;
  Block then;
  Block otherwise;
};

struct Statement : std::variant<Let, Declare, Read, Write, Move, Map, Call, Loop, If> {
  using variant::variant;
};

struct Kernel {
  // The launch's values that the graph's leaves stand for.
  Captures captures;
  expr::Graph graph;
  std::vector<Buffer> buffers;
  Block body;

  // The nodes that may take their approximate forms.
  std::set<NodeId> approximate;
  // As in expr::EmitOptions. They bound the time that long code takes to compile.
  bool outline = false;
  bool in_pieces = false;
  // Whether operands pass through shared memory to be transposed.
  bool transposes = false;

  // The grid is `blocks` by `parts`, and a cluster is `cluster` parts of one block.
  SymInt blocks;
  SymInt parts = 1;
  int cluster = 1;
  int threads = 1;
  SymInt shared_bytes;
  // If not 0, the kernel takes few enough registers for this many blocks to share a multiprocessor.
  int resident_blocks = 0;
};

}  // namespace kcd::ir
