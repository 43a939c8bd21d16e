#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "daemon/worker/frames.pb.h"

namespace kcd::worker {

// nvJitLink, opened at run time and never closed. For one thread.
//
// It assembles a small kernel in half of NVRTC's time, since it starts no C++ compiler. But its
// code is relocatable. There ptxas ignores `setmaxnreg`, spends registers on each call and assumes
// that a warp may have diverged after it, and takes a bound on a block's threads as leave to use
// all the registers that they may have.
class JitLink {
 public:
  // The one that lies beside `nvrtc`, if it reads the PTX of the version in `hello`. It is then
  // noted there.
  static std::optional<JitLink> Load(const std::filesystem::path& nvrtc, Hello& hello);

  // PTX of which it makes code as good as a whole program's for `ptx`, if there is any.
  static std::optional<std::string> Adapt(std::string_view ptx);

  struct Output {
    // Empty after a failure.
    std::string image;
    std::string log;
  };
  Output Assemble(const std::string& ptx, const std::string& target) const;

 private:
  struct Api;

  JitLink() = default;

  std::shared_ptr<const Api> api_;
};

}  // namespace kcd::worker
