#pragma once

#include <filesystem>

#include "base/file.h"

namespace kcd {

// The one place where a worker may write. It lies in the user's private folder, and goes with all
// that it holds when this is destroyed.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(ScratchFolder&&) = default;
  ~ScratchFolder();

  // Empty if no folder could be made, which only a host compile minds.
  const std::filesystem::path& path() const { return path_; }

  // It was made, and has been removed since. Its worker may then write nowhere.
  bool IsGone() const { return lock_ && !IsAt(lock_.get(), path_); }

  // Removes those of daemons that were killed.
  static void RemoveAbandoned();

 private:
  std::filesystem::path path_;
  // An flock on the folder, which shows that its daemon lives.
  UniqueFd lock_;
};

}  // namespace kcd
