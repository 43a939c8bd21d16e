#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "daemon/worker/frames.pb.h"
#include "daemon/worker/jit_link.h"
#include "daemon/worker/nvrtc_view.h"

namespace kcd::worker {

// NVRTC, opened at run time and never closed, and the nvJitLink beside it. For one thread.
class Nvrtc {
 public:
  static absl::StatusOr<Nvrtc> Load(const std::filesystem::path& library);

  const Hello& hello() const { return hello_; }

  // Finds the options that this version has, and pays what only the first compile costs. Call it
  // once, before Compile.
  absl::Status WarmUp();

  // What an order with `toolkit_headers` may include.
  void SearchIn(std::vector<std::filesystem::path> folders) {
    header_folders_ = std::move(folders);
  }

  // A report that is `compiled` or `rejected`. Source whose module would depend on the time of
  // the compile is rejected.
  Report Compile(const Order& order) const;

 private:
  struct Api;
  struct Output;

  Nvrtc() = default;
  Output Run(const Order& order, const std::vector<std::string>& extra_options,
             NvrtcView::Time time = NvrtcView::Time::kUnknown) const;
  // For kcd's own code. See min_max_guard.h.
  Output Generate(const Order& order) const;
  Output Assemble(const Order& order) const;
  // `ptx` is without the directives that start a file.
  Output AssembleInWrapper(const Order& order, std::string_view ptx) const;

  std::shared_ptr<const Api> api_;
  std::optional<JitLink> jit_link_;
  Hello hello_;
  // The line that starts this version's PTX.
  std::string ptx_version_;
  std::vector<std::string> housekeeping_;
  std::vector<std::filesystem::path> header_folders_;
};

}  // namespace kcd::worker
