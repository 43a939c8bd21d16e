#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "base/status.h"
#include "daemon/pool/scratch_folder.h"
#include "daemon/runtime/event_loop.h"
#include "daemon/settings/settings.h"
#include "daemon/worker/protocol.h"

namespace kcd {

// A running kcd-worker and its socket. For the loop's thread, which must outlast it: the kernel
// kills a worker when the thread that started it ends. Destruction kills and reaps it.
// It leads a process group, so that what it has started is killed with it.
class WorkerProcess {
 public:
  struct Exit {
    // Such as "was killed by SIGSEGV".
    std::string description;
    // By a signal that a process is sent, as against one that it brings on itself.
    bool from_outside = false;
  };
  struct Events {
    std::function<void(worker::Report)> on_report;
    // The last event, and the only one that may destroy this object.
    std::function<void(const Exit&)> on_exit;
  };

  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Start(EventLoop& loop,
                                                              const Settings& settings,
                                                              Events events);
  ~WorkerProcess();

  int pid() const { return pid_; }

  const ScratchFolder& scratch() const { return scratch_; }

  void Send(const worker::Order& order);

  // No more reports come, and on_exit follows.
  void Kill();

 private:
  WorkerProcess(EventLoop& loop, int pid, UniqueFd socket, ScratchFolder scratch, Events events);

  void Read();
  void Write();
  Exit Reap();

  const int pid_;
  WatchedFd socket_;
  const ScratchFolder scratch_;
  const Events events_;
  worker::FrameReader reader_;
  std::string outgoing_;
  size_t sent_ = 0;
  bool killed_ = false;
  bool reaped_ = false;
};

}  // namespace kcd
