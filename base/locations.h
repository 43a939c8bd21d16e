// Where things are. The daemon and its clients must agree on these without talking.

#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/status.h"

namespace kcd {

// Where the system service listens.
inline constexpr std::string_view kSystemSocket = "/run/kcd/kcd.sock";

// The program `name` of this build: beside the running executable or library, in ../bin from
// there, or else on PATH.
absl::StatusOr<std::filesystem::path> FindProgram(std::string_view name);

// The real path of libnvrtc. `given` is the library or a folder that holds it. If it is empty, the
// search goes through KCD_NVRTC, CUDA_HOME, CUDA_PATH, LD_LIBRARY_PATH, the active Python or conda
// environment, the copy that scripts/setup fetched, /usr/local/cuda and the system's folders.
absl::StatusOr<std::filesystem::path> FindNvrtc(const std::filesystem::path& given = {});

// The socket of this user's own daemon. It is named for the two files, so that other builds, and
// these after an upgrade, get another daemon. It lies in UserFolder.
absl::StatusOr<std::filesystem::path> UserSocketPath(const std::filesystem::path& kcd,
                                                     const std::filesystem::path& nvrtc);

// Where this user's daemons keep sockets and scratch files. It is made, private and the user's own.
absl::StatusOr<std::filesystem::path> UserFolder();
// The last part of its path.
std::string UserFolderName();

}  // namespace kcd
