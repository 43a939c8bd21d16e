// What the commands in different folders of kcdctl have in common.

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "client/cpp/connection/connection.h"

// CLI11's header takes seconds to compile, so only the files that declare flags include it.
namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace kcd::cli {

// The longest message that protobuf can parse.
inline constexpr size_t kMaxArtifactBytes = (size_t{1} << 31) - 1;

// What each command does, by name, once its flags are parsed. An action owns those flags' values.
using Actions =
    std::map<std::string, std::function<absl::Status(const std::shared_ptr<client::Connection>&)>>;

struct RunOptions {
  std::string file;
  std::string target;
  // Each is NAME=TEXT.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> scalars;
};

struct InspectOptions {
  std::string file;
  std::string dump;
  bool json = false;
};

}  // namespace kcd::cli
