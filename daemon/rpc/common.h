// What the daemon's gRPC services share.

#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include <atomic>
#include <string>
#include <vector>

#include "base/status.h"
#include "cache/store.h"

namespace kcd {

struct Traffic {
  // Of CompileKernel.
  std::atomic<uint64_t> calls = 0;
  // Any that may wait for a compile.
  std::atomic<uint64_t> in_flight = 0;
  std::atomic<bool> draining = false;
};

inline grpc::Status ToGrpc(const absl::Status& status) {
  // A client drops trailers over 8 kB, and a byte may take three there.
  constexpr size_t kLongest = 2400;
  std::string message(Message(status));
  if (message.size() > kLongest) {
    size_t end = kLongest;
    while (end > 0 && (message[end] & 0xc0) == 0x80) --end;
    message = message.substr(0, end) + "...";
  }
  return {static_cast<grpc::StatusCode>(status.code()), message};
}

// What cannot be read counts as an empty request, which is refused.
inline std::string FromBuffer(const grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  if (!buffer.Dump(&slices).ok()) return "";
  std::string bytes;
  bytes.reserve(buffer.Length());
  for (const grpc::Slice& slice : slices) {
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return bytes;
}

// Without a copy: the buffer keeps the blob alive.
inline grpc::ByteBuffer ToBuffer(const Blob& blob) {
  const grpc::Slice slice(
      const_cast<char*>(blob->data()), blob->size(),
      [](void* owner) { delete static_cast<Blob*>(owner); }, new Blob(blob));
  return {&slice, 1};
}

}  // namespace kcd
