#include "kernels/ir/intrinsics.h"

#include <fmt/format.h>

#include <map>

namespace kcd::ir {

Spelling SpellingOf(Intrinsic intrinsic) {
  using enum Intrinsic;
  static const std::map<Intrinsic, Spelling> kSpellings = {
      {kThread, {"threadIdx.x", ""}},
      {kBlock, {"block", ""}},
      {kPart, {"blockIdx.y", ""}},
      {kArgument, {"arguments[{}]", ""}},
      {kQuotient, {"Quotient({})", "device/access"}},
      {kFraction, {"op::Fraction({})", "device/exponent"}},
      {kExponent, {"op::Exponent({})", "device/exponent"}},
      {kScale, {"op::Scale({})", "device/exponent"}},
      {kBarrier, {"__syncthreads()", ""}},
      {kShuffle, {"__shfl_sync(~0u, {})", ""}},
      {kShuffleXor, {"__shfl_xor_sync(~0u, {})", ""}},
      {kAtomicAdd, {"AtomicAdd({})", "device/atomic"}},
      {kAtomicMax, {"AtomicMax({})", "device/atomic"}},
      {kReportFaults, {"ReportFaults({})", "device/atomic"}},
      {kConceal, {"Conceal({})", "device/access"}},
      {kTranspose, {"host::Transpose({})", "host/transpose"}},
      {kOverlapLaunches, {"OverlapLaunches()", "device/launch"}},
      {kOpenMailbox, {"mailbox::Open({})", "device/mailbox"}},
      {kAnnounceMailboxes, {"mailbox::AnnounceAll()", "device/mailbox"}},
      {kAwaitMailboxes, {"mailbox::AwaitAll()", "device/mailbox"}},
      {kSend, {"mailbox::Send({})", "device/mailbox"}},
      {kAwaitLetters, {"mailbox::AwaitLetters({})", "device/mailbox"}},
  };
  return kSpellings.at(intrinsic);
}

std::string IncludeLine(std::string_view header) {
  return fmt::format("#include \"kernels/{}.cuh\"\n", header);
}

}  // namespace kcd::ir
