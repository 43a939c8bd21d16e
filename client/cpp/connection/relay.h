// Compiles for a forked process, which cannot use the gRPC that it inherited. A fresh kcdctl of the
// same build makes the call instead.

#pragma once

#include "base/status.h"
#include "client/cpp/connection/connection.h"

namespace kcd::client {

// kcdctl's hidden command. Its arguments are the address, the system socket and the NVRTC fallback,
// and it reads the other options from the environment that it inherits. It reads a binary request,
// and writes a status code in one byte and then the response or the message.
inline constexpr std::string_view kRelayCommand = "--relay";

absl::StatusOr<v1::CompileKernelResponse> CompileThroughRelay(
    const Options& options, const v1::CompileKernelRequest& request, const Hooks& hooks);

// The other end, on standard input and output.
absl::Status ServeRelay(Options options);

}  // namespace kcd::client
