// Plans the kernels for a few queries: decode.cuh or latent.cuh, and then combine.cuh.

#pragma once

#include <optional>
#include <string>

#include "kernels/attention/forward/outputs.h"

namespace kcd::attention {

inline constexpr int kMostQueriesToDecode = 16;

// Whether the request allows these kernels, and the target has room for them. `context` is that of
// the widest slice.
bool MayDecode(const Context& context);

class Decoder {
 public:
  // Chooses the kernel and its shape, by knobs whose names start with `prefix`. With sequences, it
  // asks the index for its lists. The arguments must outlive the object.
  Decoder(const Context& context, const Outputs& outputs, const std::string& prefix);

  // With sequences, `map` is the one for this launch's mask, if the tiles' kernel has made one.
  void Launch(const std::optional<TileMap>& map);

 private:
  enum class Form {
    kPlain,
    // float8 keys and values stay so in shared memory.
    kFloat8,
    kLatent,
  };

  // The rows of a fragment, and the keys of a run.
  int side() const { return form_ == Form::kLatent ? 64 : 16; }
  int least_split_keys() const { return form_ == Form::kLatent ? 256 : 128; }
  // Whether a block that has all of its rows' keys writes their results itself.
  bool finishes_unsplit() const {
    return form_ == Form::kLatent || (form_ == Form::kPlain && !context_.problem.sequences);
  }
  int SharedBytes(const Problem& p) const;
  void DescribeTensors(const Context& context, const Outputs& outputs, Kernel& kernel) const;
  void LaunchSlice(const Context& context, const Outputs& outputs);

  const Context& context_;
  std::vector<Slice> slices_;
  Form form_ = Form::kPlain;
  int stages_ = 3;
  // So many heads share the rows of a fragment.
  SymInt packed_heads_;
  // About how many blocks to launch.
  SymInt blocks_;
  std::optional<BlockLists> lists_;
  std::optional<TileMap> map_;
};

}  // namespace kcd::attention
