// The two products of decode.cuh, for a fragment of queries and a run of keys. Each method is for a
// whole warp.
//
// Needs the generated Params and constants (decode.cc).

#pragma once

#include "kernels/attention/forward/decode_runs.cuh"
#include "kernels/device/float8.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/device/tensor_view.cuh"

namespace kcd {

using Scores = float[1][kRunKeys / 2];
using Output = float[1][kPaddedValueDim / 2];
using QueryTile = SharedTile<16, kPaddedHeadDim, sizeof(Element)>;

// For keys and values that are Element in shared memory.
template <class T>
class PlainProducts {
 public:
  using KeyTile = SharedTile<kRunKeys, kPaddedHeadDim, sizeof(T)>;
  using ValueTile = SharedTile<kRunKeys, kPaddedValueDim, sizeof(T)>;

  // The queries need have landed only by the first Score.
  explicit PlainProducts(const QueryTile& queries) : queries_(queries) {}

  void Score(Scores& scores, const KeyTile& keys) const {
    if constexpr (sizeof(T) == 2 || kTf32) {
      AddProduct<T, kTf32, kPaddedHeadDim>(scores, SumOverColumns(queries_), SumOverColumns(keys));
    } else {
      // A lone query's lse shows all of a score's error. These sums round less than the tensor
      // cores.
#pragma unroll 1
      for (int first = 0; first < kPaddedHeadDim; first += 8) {
#pragma unroll
        for (int i = 0; i < kRunKeys / 2; ++i) {
          const float* query = queries_.values[FragmentRow(i / 2 % 2)] + first;
          const float* key = keys.values[FragmentColumn(i)] + first;
          float run = 0;
#pragma unroll
          for (int term = 0; term < 8; ++term) run = fmaf(query[term], key[term], run);
          scores[0][i] += run;
        }
      }
    }
  }

  static void AddValues(Output& out, const Scores& weights, const ValueTile& values) {
    RegisterOperand<T, kRunKeys> operand[1];
    operand[0].Set(weights[0]);
    AddProduct<T, kTf32, kRunKeys>(out, operand, SumOverRows(values));
  }

  // Writes this lane's part of its row `r`, times `scale`.
  static void Store(float* row, const Output& out, int r, float scale) {
#pragma unroll
    for (int i = 2 * r; i < kPaddedValueDim / 2; i += 4) {
      *reinterpret_cast<float2*>(row + FragmentColumn(i)) = {out[0][i] * scale,
                                                             out[0][i + 1] * scale};
    }
  }

 private:
  const SharedTile<16, kPaddedHeadDim, sizeof(T)>& queries_;
};

// For float8 keys and values, which stay so in shared memory, where a pair counts as one 16-bit
// element. Both head dims are multiples of 32.
//
// One instruction widens a pair to float16, so the products are float16 whatever T is. A lane gets
// four neighbouring columns of a key where mma expects two and two. The order of a sum's terms is
// free, so the queries are read likewise. The output's columns are put in order as they are stored.
template <class T>
class Float8Products {
 public:
  using KeyTile = SharedTile<kRunKeys, kPaddedHeadDim / 2>;
  using ValueTile = SharedTile<kRunKeys, kPaddedValueDim / 2>;

  // Waits for the copy of the queries. A power of two brings each row into float16's range, where
  // all is exact but elements 2^28 times smaller than the row's largest.
  template <class Tile>
  explicit Float8Products(const Tile& queries) {
    CommitCopies();
    AwaitCopies();
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto element = [&](int i) {
        const int column = i / 4 * 16 + Lane() % 4 * 4 + i % 4;
        const unsigned chunk = queries.Chunk(FragmentRow(r), column / 8 * 8);
        return op::Cast<float>(static_cast<const T*>(__cvta_shared_to_generic(chunk))[column % 8]);
      };
      float largest = 0x1p-100F;
#pragma unroll
      for (int i = 0; i < kCount; ++i) largest = fmaxf(largest, fabsf(element(i)));
      const unsigned exponent = __float_as_uint(QuadMax(largest)) & 0x7f800000;
      unscale_[r] = __uint_as_float(exponent - (14 << 23));
      const float scale = __uint_as_float((254U + 14 << 23) - exponent);
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        queries_[i + r] = Pack<Half>(element(i) * scale, element(i + 1) * scale);
      }
    }
  }

  void Score(Scores& scores, const KeyTile& keys) const {
#pragma unroll
    for (int column = 0; column < kPaddedHeadDim; column += 32) {
      unsigned bytes[4];
      LoadMatrices(keys.Fragment(0, column / 2), bytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned right[2] = {WidenPair<Half>(bytes[i]), WidenPair<Half>(bytes[i] >> 16)};
        mma::Step<Half>(scores[0] + i % 2 * 4, queries_ + column / 4 + i / 2 * 4, right);
      }
    }
    ScaleRows(scores[0], unscale_);
  }

  // Of each 16 columns of `out`, the first 8 are the even ones.
  static void AddValues(Output& out, const Scores& weights, const ValueTile& values) {
    unsigned left[4];
    PackFragment<Half>(weights[0], left);
#pragma unroll
    for (int column = 0; column < kPaddedValueDim; column += 32) {
      unsigned bytes[4];
      LoadMatrices<true>(values.Fragment(0, column / 2), bytes);
      for (unsigned& word : bytes) word = __byte_perm(word, 0, 0x3120);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned* words = bytes + i / 2 * 2;
        const unsigned right[2] = {WidenPair<Half>(words[0] >> i % 2 * 16),
                                   WidenPair<Half>(words[1] >> i % 2 * 16)};
        mma::Step<Half>(out[0] + column / 2 + 4 * i, left, right);
      }
    }
  }

  static void Store(float* row, const Output& out, int r, float scale) {
#pragma unroll
    for (int column = 0; column < kPaddedValueDim; column += 16) {
      const float* even = out[0] + column / 2 + 2 * r;
      *reinterpret_cast<float4*>(row + column + Lane() % 4 * 4) = {
          even[0] * scale, even[4] * scale, even[1] * scale, even[5] * scale};
    }
  }

 private:
  // A lane's elements of one query.
  static constexpr int kCount = kPaddedHeadDim / 4;

  unsigned queries_[kCount];
  float unscale_[2];
};

template <bool kFloat8>
struct ProductsFor {
  using Type = PlainProducts<Element>;
};
template <>
struct ProductsFor<true> {
  using Type = Float8Products<Element>;
};
using Products = ProductsFor<kKeepsFloat8>::Type;

}  // namespace kcd
