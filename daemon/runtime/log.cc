#include "daemon/runtime/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "base/text.h"

namespace kcd {
namespace {

// The variable alone proves nothing, as it is inherited past a redirection.
bool StderrIsJournal() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat info{};
  return stream && fstat(STDERR_FILENO, &info) == 0 &&
         stream == fmt::format("{}:{}", info.st_dev, info.st_ino);
}

}  // namespace

void Log(LogLevel level, std::string_view message) {
  static const bool journal = StderrIsJournal();
  static spdlog::logger logger = [] {
    spdlog::logger made("kcd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern(journal ? "%v" : "%Y-%m-%d %H:%M:%S.%e kcd %l: %v");
    return made;
  }();
  std::string line = Printable(message);
  if (journal) line = fmt::format("<{}>{}", static_cast<int>(level), line);
  logger.log(level == LogLevel::kError     ? spdlog::level::err
             : level == LogLevel::kWarning ? spdlog::level::warn
                                           : spdlog::level::info,
             spdlog::string_view_t(line));
}

}  // namespace kcd
