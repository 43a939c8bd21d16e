// A repro in memory and as text. kcd/v1/repro.proto gives the format.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "kcd/v1/repro.pb.h"

namespace kcd::client::repro {

inline constexpr size_t kMaxFileBytes = size_t{16} << 30;

using Failure = v1::Repro::Failure;

Failure MakeFailure(Failure::Kind kind, std::string_view message);

// How a compile failed. KIND_UNSPECIFIED if the request is not to blame, as when no daemon answers.
Failure::Kind KindOfCompileError(const absl::Status& status);

inline constexpr const char* kArtifact = "artifact";
inline std::string InputName(const std::string& tensor) { return "input " + tensor; }
// What a launch left in an output. These pass between processes, and are in no stored file.
inline std::string ResultName(const std::string& tensor) { return "result " + tensor; }

// Copies share their attachments' bytes.
struct Repro {
  v1::Repro record;
  std::map<std::string, std::shared_ptr<const std::string>> attachments;

  // Null if there is none.
  const std::string* Find(const std::string& name) const;
  void Attach(const std::string& name, std::string bytes);
  // Drops the largest inputs until the rest have at most this many bytes.
  void LimitInputs(uint64_t bytes);
};

// Protobuf's text format, with a line for each line of code.
std::string ReadableText(const google::protobuf::Message& message);

std::string Encode(const Repro& repro);

// Whether it starts as a repro does, in any encoding.
bool LooksLikeRepro(std::string_view bytes);

// DATA_LOSS for a cut or damaged file, and FAILED_PRECONDITION for one of a newer kcd.
absl::StatusOr<Repro> Decode(std::string_view bytes);

}  // namespace kcd::client::repro
