#include "daemon/worker/min_max_guard.h"

#include <array>
#include <cstdint>

#include "kernels/plan/assembly.h"
#include "tests/kernels/ptx/interpreter.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

// As NVRTC lays out its own code and inline assembly.
constexpr std::string_view kPtx = R"(.visible .entry k(.param .u64 p) {
  .reg .b16 %h<3>; .reg .b32 %r<3>; .reg .b64 %d<4>; .reg .pred %p;
  ld.param.u64 %d3, [p];
  ld.global.v2.b64 {%d0, %d1}, [%d3];
  cvt.u32.u64 %r0, %d0; cvt.u32.u64 %r1, %d1; cvt.u16.u64 %h0, %d0; cvt.u16.u64 %h1, %d1;
  setp.gt.s32 %p, %r0, %r1;
  // begin inline asm
  {min.s16 %h2,%h0,%h1;}
$L1:
  mov.b32 %r2, 7;
  @%p max.u32 	%r2, %r0, %r1;
  selp.b64 %d2, %d0, %d1, %p;
  red.global.max.s32 [%d3+20], %r0;
  min.f32 %r0, %r0, %r1;
  st.global.b64 [%d3], %d2; st.global.b32 [%d3+8], %r2; st.global.b16 [%d3+16], %h2;
  ret;
})";

std::array<int64_t, 3> Results(std::string_view text, int64_t a, int64_t b) {
  alignas(16) std::array<int64_t, 3> memory = {a, b};
  const auto parameter = reinterpret_cast<uintptr_t>(memory.data());
  Machine machine;
  ptx::RunThread(ptx::Program(Must(JoinPtx(text, {}))), "k", &parameter, {}, machine);
  return memory;
}

int Fences(std::string_view text) {
  int count = 0;
  for (size_t at = 0; (at = text.find("prmt", at + 1)) != text.npos;) ++count;
  return count;
}

TEST_CASE("A fence follows each integer minimum, maximum and selection, and changes no value") {
  CHECK(Fences(WithFences(kPtx, worker::Fenced::kMinMax)) == 2);
  const std::string fenced = WithFences(kPtx, worker::Fenced::kSelectionsToo);
  CHECK(Fences(fenced) == 3);
  const int64_t a = GENERATE(-0x123456789abc, 0x7edcba9876543210);
  const int64_t b = GENERATE(-2, 0x1122334455667788);
  CHECK(Results(fenced, a, b) == Results(kPtx, a, b));
  CHECK(Results(fenced, a, b)[0] == (static_cast<int32_t>(a) > static_cast<int32_t>(b) ? a : b));
}

}  // namespace
}  // namespace kcd::test
