// Checks JSON against a message type before protobuf parses it. Protobuf's own errors give no line
// and no cure, and its parser lets a repeated key replace or extend the first in silence.

#pragma once

#include <google/protobuf/descriptor.h>

#include <string>
#include <string_view>

#include "base/status.h"

namespace kcd {

// The complaint in both formats of request, since the character may be invisible.
inline constexpr std::string_view kNotAscii =
    "a character outside quotes is not ASCII; retype it, with plain quotes, spaces and signs";

// `text` is UTF-8. An error reads "line 3, column 9: tensors[1].shape: what and the cure".
absl::Status CheckJson(std::string_view text, const google::protobuf::Descriptor& type);

// "unknown field `x`", with what may have been meant.
std::string DescribeUnknownField(const google::protobuf::Descriptor& type, std::string_view name);

}  // namespace kcd
