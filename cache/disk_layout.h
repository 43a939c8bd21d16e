// Where a DiskStore's files lie: the entry with the key abcdef... is FOLDER/ab/cdef....

#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <stop_token>
#include <vector>

#include "base/sha256.h"

namespace kcd {

struct DiskFile {
  std::filesystem::path path;
  // In whole blocks, as `du` counts.
  uint64_t bytes = 0;
  // Its modification time.
  std::chrono::system_clock::time_point last_use;
  bool regular = false;
};

// Nothing if there is no such file or folder. It follows no link.
std::optional<DiskFile> StatFile(const std::filesystem::path& path);

// Of a file or a folder itself, or 0 if there is none.
uint64_t BytesOf(const std::filesystem::path& path);
// Of a folder and all that it holds.
uint64_t BytesUnder(const std::filesystem::path& folder);

std::filesystem::path PathOfEntry(const std::filesystem::path& folder, const Digest& key);
Digest KeyOfEntry(const std::filesystem::path& path);

struct DiskListing {
  std::vector<DiskFile> entries;
  // What the folders themselves take.
  uint64_t folder_bytes = 0;
};

// Also removes empty folders, and what a writer that died has left. It goes by names, so that a
// folder that was given by mistake loses none of its own files.
DiskListing ListAndTidy(const std::filesystem::path& folder, const std::stop_token& stop = {});

}  // namespace kcd
