#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "client/cpp/common/compiler.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd::client {

// What a process has fetched, in bounded memory, since most processes never save it: first whole
// artifacts, and then only their requests. Copies are cheap. One thread at a time may use each.
class UsedArtifacts {
 public:
  // The bytes that artifacts may take, and that requests may take besides.
  static constexpr size_t kDefaultLimit = size_t{64} << 20;

  explicit UsedArtifacts(size_t limit = kDefaultLimit) : limit_(limit) {}

  // `source` gave `artifact` for `request`, and can be asked again.
  void Note(const v1::CompileKernelRequest& request, const std::string& artifact,
            const std::shared_ptr<const Compiler>& source);

  // Calls `take` with each artifact, and fetches again those of which only the request was kept.
  absl::Status ForEach(const Hooks& hooks,
                       const std::function<absl::Status(v1::Artifact)>& take) const;

 private:
  struct Use {
    // An artifact, or with `source` a request.
    std::shared_ptr<const std::string> bytes;
    std::shared_ptr<const Compiler> source;
  };

  size_t limit_;
  size_t artifact_bytes_ = 0;
  size_t request_bytes_ = 0;
  bool overflowed_ = false;
  // Each key views its value's `bytes`.
  std::unordered_map<std::string_view, Use> uses_;
};

}  // namespace kcd::client
