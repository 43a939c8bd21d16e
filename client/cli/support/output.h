// What kcdctl prints. Results go to stdout, and errors and warnings to stderr.

#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "base/status.h"

namespace kcd::cli {

// "kcdctl: message". Prints nothing for an empty message.
void Complain(const absl::Status& status);
void Warn(std::string_view place, std::string_view warning);

// Such as "61.4 kB".
std::string FormatBytes(uint64_t bytes);
// Such as "0.4 s", "12 min" or "3 d".
std::string FormatSeconds(double seconds);

using JsonStrings = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// One line of JSON: `strings`, and then the message's fields under their names in the .proto file.
// Unlike in protobuf's mapping, every number is a number, and a field at its default is present.
// Fields of bytes are left out.
std::string JsonLine(JsonStrings strings, const google::protobuf::Message* message = nullptr);

}  // namespace kcd::cli
