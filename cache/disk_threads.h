#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>

namespace kcd {

// Makes calls to a file system that may hang, as a network's does when its server has gone. Such a
// call cannot be interrupted, so it runs on a thread of this object's, and its caller waits for
// only so long. While one is overdue, no other is made. Any thread may use it.
class DiskThreads {
 public:
  static constexpr int kThreads = 4;
  static constexpr std::chrono::seconds kLimit{5};

  DiskThreads();
  // It waits for no call that is still under way.
  ~DiskThreads();

  // Gives the result of `work`, or nothing if the file system does not answer. `work` may then
  // outlive its caller and this object, so it must own all that it uses.
  template <class Work>
  std::optional<std::invoke_result_t<Work>> Run(Work work) {
    const auto result = std::make_shared<std::optional<std::invoke_result_t<Work>>>();
    if (!RunTask([result, work = std::move(work)] { *result = work(); })) return std::nullopt;
    return std::move(*result);
  }

 private:
  struct Shared;

  bool RunTask(std::function<void()> task);

  const std::shared_ptr<Shared> shared_;
};

}  // namespace kcd
