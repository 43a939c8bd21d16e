#include "daemon/runtime/event_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <utility>

#include "base/awake_clock.h"

namespace kcd {

namespace asio = boost::asio;
using boost::system::error_code;

struct EventLoop::Impl {
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> keep_running{context.get_executor()};
};

EventLoop::EventLoop() : impl_(std::make_unique<Impl>()) {}
EventLoop::~EventLoop() = default;

void EventLoop::Post(Task task) { asio::post(impl_->context, std::move(task)); }

void EventLoop::RunUntil(const std::function<bool()>& done) {
  while (!done()) impl_->context.run_one();
}

// Asio cannot recall a handler that is already due, so handlers check that they are still wanted.
struct Timer::Impl {
  explicit Impl(asio::io_context& context) : timer(context) {}

  asio::steady_timer timer;
  uint64_t starts = 0;
  Task task;
};

Timer::Timer(EventLoop& loop) : impl_(std::make_shared<Impl>(loop.impl_->context)) {}

void Timer::Start(std::chrono::nanoseconds delay, Task task) {
  impl_->task = std::move(task);
  impl_->timer.expires_after(delay);
  impl_->timer.async_wait([weak = std::weak_ptr(impl_), start = ++impl_->starts](error_code) {
    const auto impl = weak.lock();
    if (impl && impl->starts == start && impl->task) std::exchange(impl->task, nullptr)();
  });
}

void Timer::StartLimit(std::chrono::nanoseconds limit, Task task) {
  if (limit <= AwakeClock::kLongestStep) {
    Start(limit, std::move(task));
    return;
  }
  Start(AwakeClock::kLongestStep, [this, limit, task = std::move(task)]() mutable {
    StartLimit(limit - AwakeClock::kLongestStep, std::move(task));
  });
}

void Timer::Cancel() {
  impl_->task = nullptr;
  impl_->timer.cancel();
}

bool Timer::pending() const { return impl_->task != nullptr; }

struct WatchedFd::Impl : std::enable_shared_from_this<Impl> {
  Impl(asio::io_context& context, int fd) : descriptor(context, fd) {}

  void Wait(asio::posix::descriptor_base::wait_type event, Task task) {
    descriptor.async_wait(event, [weak = weak_from_this(), task = std::move(task)](error_code) {
      if (!weak.expired()) task();
    });
  }

  asio::posix::stream_descriptor descriptor;
};

WatchedFd::WatchedFd(EventLoop& loop, UniqueFd fd)
    : impl_(std::make_shared<Impl>(loop.impl_->context, fd.Release())) {
  impl_->descriptor.native_non_blocking(true);
}

int WatchedFd::get() const { return impl_->descriptor.native_handle(); }

void WatchedFd::WhenReadable(Task task) {
  impl_->Wait(asio::posix::descriptor_base::wait_read, std::move(task));
}

void WatchedFd::WhenWritable(Task task) {
  impl_->Wait(asio::posix::descriptor_base::wait_write, std::move(task));
}

struct ThreadPool::Impl : asio::thread_pool {
  using thread_pool::thread_pool;
};

ThreadPool::ThreadPool(int threads) : impl_(std::make_unique<Impl>(threads)) {}
ThreadPool::~ThreadPool() { Join(); }

void ThreadPool::Post(Task task) { asio::post(impl_->get_executor(), std::move(task)); }
void ThreadPool::Join() { impl_->join(); }

}  // namespace kcd
