// Folders for what kcd keeps. Whoever can write there chooses the code that the user runs, and
// whoever can read there sees the user's code and data.

#pragma once

#include <filesystem>

#include "base/file.h"
#include "base/status.h"

namespace kcd {

// Makes the folder, and those above it that are missing, open to this user alone whatever the
// umask. It leaves alone any that exists.
absl::Status MakePrivateFolders(const std::filesystem::path& folder);

// Opens a lock or a log, and makes it if need be, for this user to read and write whatever the
// umask. `flags` are open's.
absl::StatusOr<UniqueFd> OpenPrivateFile(const std::filesystem::path& path, int flags = 0);

// PERMISSION_DENIED if the folder exists and is another user's.
absl::Status CheckOwner(const std::filesystem::path& folder);

// For a folder that only kcd uses. It checks the owner, and closes the folder to other users. It is
// PERMISSION_DENIED if they can still write there.
absl::Status KeepPrivate(const std::filesystem::path& folder);

}  // namespace kcd
