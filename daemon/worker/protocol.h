// What both ends of a worker's socket share. A frame is a 4-byte little-endian length and a
// message of frames.proto.

#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/status.h"
#include "daemon/worker/frames.pb.h"

namespace kcd::worker {

// Part of every module's key. Raise it when the frames change, or when a worker would make
// something else of the same order.
inline constexpr uint32_t kRecipe = 5;

// The socket is the worker's standard input, where no library prints.
inline constexpr int kSocketFd = 0;

inline constexpr uint32_t kMaxFrameBytes = uint32_t{1} << 30;

std::string EncodeFrame(const google::protobuf::MessageLite& message);

// Gathers a stream's bytes into messages.
class FrameReader {
 public:
  void Append(std::string_view bytes) { buffer_ += bytes; }

  // False if no whole frame is there yet. After DATA_LOSS the stream is of no more use.
  absl::StatusOr<bool> Next(google::protobuf::MessageLite& message);

 private:
  std::string buffer_;
};

// Text that changes whenever the file is written to or replaced. Empty if there is no such file.
std::string FileStamp(const std::filesystem::path& path);

}  // namespace kcd::worker
