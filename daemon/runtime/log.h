// The daemon's log: one line for each event, on stderr. Any thread may write to it.

#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace kcd {

// Each has the value of its syslog priority.
enum class LogLevel { kError = 3, kWarning = 4, kInfo = 6 };

// Where stderr is the journal, a line starts with its priority. Elsewhere it starts with the time.
void Log(LogLevel level, std::string_view message);

template <class... Args>
void LogInfo(fmt::format_string<Args...> format, Args&&... args) {
  Log(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void LogWarning(fmt::format_string<Args...> format, Args&&... args) {
  Log(LogLevel::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kcd
