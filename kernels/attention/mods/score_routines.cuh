// The stages of a ScoreMod, as the routines that spliced_score.cuh inlines. Their second parameter
// is the kernel's.
//
// Needs the generated Captures and ScoreMod.

#pragma once

#include "kernels/device/routine.cuh"

namespace kcd {

template <class T>
union InWords {
  uint32 words[4];
  T value;
};

template <class T, int kFirst>
T Terms() {
  using routine::In;
  static_assert(sizeof(T) <= sizeof(uint32[4]));
  return InWords<T>{{In<uint32, kFirst>(), In<uint32, kFirst + 1>(), In<uint32, kFirst + 2>(),
                     In<uint32, kFirst + 3>()}}
      .value;
}

// A result may share its register with an argument, so one statement writes them all.
template <class T>
void GiveTerms(T terms) {
  InWords<T> own = {};
  own.value = terms;
  asm volatile(
      "mov.b32 kcd_operand_0, %0; mov.b32 kcd_operand_1, %1; "
      "mov.b32 kcd_operand_2, %2; mov.b32 kcd_operand_3, %3;" ::"r"(own.words[0]),
      "r"(own.words[1]), "r"(own.words[2]), "r"(own.words[3]));
}

extern "C" __global__ void kcd_routine_head(int, const __grid_constant__ Captures captures) {
  GiveTerms(ScoreMod::AtHead(captures, routine::In<int, 4>(), routine::In<int, 5>()));
}

extern "C" __global__ void kcd_routine_row(int, const __grid_constant__ Captures captures) {
  GiveTerms(ScoreMod::AtRow(captures, Terms<ScoreMod::Head, 4>(), routine::In<int, 8>()));
}

extern "C" __global__ void kcd_routine_column(int, const __grid_constant__ Captures captures) {
  GiveTerms(ScoreMod::AtColumn(captures, Terms<ScoreMod::Head, 4>(), routine::In<int, 8>()));
}

extern "C" __global__ void kcd_routine_score(int, const __grid_constant__ Captures captures) {
  // Its first two words are the value, and the faults or the slope.
  const InWords<ScoreMod::Result> result = {
      .value = ScoreMod::At(captures, Terms<ScoreMod::Head, 2>(), Terms<ScoreMod::Row, 6>(),
                            Terms<ScoreMod::Column, 10>(), routine::In<int, 14>(),
                            routine::In<float, 15>(), routine::In<float, 16>(), 0)};
  asm volatile("mov.b32 kcd_operand_0, %0; mov.b32 kcd_operand_1, %1;" ::"r"(result.words[0]),
               "r"(result.words[1]));
}

}  // namespace kcd
