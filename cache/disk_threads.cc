#include "cache/disk_threads.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/awake_clock.h"

namespace kcd {

struct DiskThreads::Shared {
  struct Call {
    std::function<void()> task;
    std::condition_variable ended;
    bool done = false;
    bool overdue = false;
  };

  void Serve() {
    std::unique_lock lock(mutex);
    while (true) {
      wanted.wait(lock, [this] { return closed || !queue.empty(); });
      if (closed) return;
      const std::shared_ptr<Call> call = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      call->task();
      lock.lock();
      call->done = true;
      if (call->overdue) --overdue;
      call->ended.notify_one();
    }
  }

  std::mutex mutex;
  std::condition_variable wanted;
  std::deque<std::shared_ptr<Call>> queue;
  int overdue = 0;
  bool closed = false;
};

DiskThreads::DiskThreads() : shared_(std::make_shared<Shared>()) {
  for (int i = 0; i < kThreads; ++i) std::thread(&Shared::Serve, shared_).detach();
}

DiskThreads::~DiskThreads() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->closed = true;
  shared_->wanted.notify_all();
}

bool DiskThreads::RunTask(std::function<void()> task) {
  const auto call = std::make_shared<Shared::Call>();
  call->task = std::move(task);
  std::unique_lock lock(shared_->mutex);
  if (shared_->overdue > 0) return false;
  shared_->queue.push_back(call);
  shared_->wanted.notify_one();
  for (AwakeClock clock; clock.Read() < kLimit;) {
    if (call->ended.wait_for(lock, AwakeClock::kLongestStep, [&] { return call->done; }))
      return true;
  }
  call->overdue = true;
  ++shared_->overdue;
  return false;
}

}  // namespace kcd
