// The GPU's own scalar instructions, with stand-ins for the host.

#pragma once

#include "kernels/device/scalar_types.cuh"

namespace kcd::op {

// The ways in which some operations can be computed.
enum Form {
  kPlain,
  // As accurate, with no call and no stack, either of which would serialise a wgmma pipeline.
  kNoCall,
  // With no call either, and the error that docs/expressions.md gives.
  kApproximate,
};

namespace hardware {

#ifdef __CUDACC__
#define KCD_INSTRUCTION(Name, Type, constraint, instruction, on_host) \
  KCD_INLINE Type Name(Type x) {                                      \
    asm(instruction " %0, %1;" : "=" constraint(x) : constraint(x));  \
    return x;                                                         \
  }
#else
#define KCD_INSTRUCTION(Name, Type, constraint, instruction, on_host) \
  KCD_INLINE Type Name(Type x) { return on_host; }
#endif

// All are approximate, and those with .ftz take subnormal numbers for 0.
KCD_INSTRUCTION(Rcp, float, "f", "rcp.approx.ftz.f32", 1 / x)
KCD_INSTRUCTION(Rcp, double, "d", "rcp.approx.ftz.f64", 1 / x)
KCD_INSTRUCTION(Rsqrt, float, "f", "rsqrt.approx.ftz.f32", 1 / sqrt(double{x}))
KCD_INSTRUCTION(Sqrt, float, "f", "sqrt.approx.ftz.f32", sqrtf(x))
KCD_INSTRUCTION(Exp2, float, "f", "ex2.approx.ftz.f32", exp2f(x))
KCD_INSTRUCTION(Log2, float, "f", "lg2.approx.ftz.f32", log2f(x))
KCD_INSTRUCTION(Tanh, float, "f", "tanh.approx.f32", tanhf(x))

#undef KCD_INSTRUCTION

}  // namespace hardware

// These give NaN if either side is NaN.
template <class T>
KCD_INLINE T Min(T a, T b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (Same<T, float>) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  }
#endif
  // A CPU has one instruction for this line, and needs twice the time if the two are joined.
  const T least = b < a ? b : a;
  return b != b ? b : least;
}

template <class T>
KCD_INLINE T Max(T a, T b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (Same<T, float>) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  }
#endif
  const T greatest = b > a ? b : a;
  return b != b ? b : greatest;
}

// A product that is rounded before it is added to anything. The host needs -ffp-contract=off.
#ifdef __CUDACC__
KCD_INLINE float Mul(float a, float b) { return __fmul_rn(a, b); }
KCD_INLINE double Mul(double a, double b) { return __dmul_rn(a, b); }
#else
KCD_INLINE float Mul(float a, float b) { return a * b; }
KCD_INLINE double Mul(double a, double b) { return a * b; }
#endif

}  // namespace kcd::op
