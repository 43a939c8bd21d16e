// Other projects' headers that most sources need, and that take as long to read as a source takes
// to compile. The build and scripts/lint each read them once. No source includes this file.

#include <fmt/format.h>
#include <google/protobuf/generated_enum_reflection.h>
#include <google/protobuf/generated_message_reflection.h>
#include <google/protobuf/message.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/strings/str_join.h"
