// `doctor`: tries each thing that a kernel needs, and says how to mend what fails.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/environment.h"
#include "base/locations.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cli/commands.h"
#include "client/cli/support/output.h"
#include "client/cpp/connection/frozen.h"
#include "client/cpp/runtime/context.h"
#include "proto/support/target.h"

namespace kcd::cli {
namespace {

namespace fs = std::filesystem;

// A compile is answered before it is written to the remote cache, which may yet refuse it.
absl::StatusOr<v1::GetStatusResponse> StatusOnceWritten(const client::Channel& channel) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (true) {
    KCD_ASSIGN_OR_RETURN(v1::GetStatusResponse status, channel.GetStatus({}));
    const v1::RemoteCacheStatus& remote = status.remote_cache();
    if (remote.pending_writes() == 0 || !remote.problem().empty() ||
        std::chrono::steady_clock::now() > limit) {
      return status;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

class Examination {
 public:
  explicit Examination(const client::Options& options) : options_(options) {}

  // Returns whether nothing failed.
  bool Run(const client::Connection& connection) {
    // Reach would start another daemon in the place of one that is frozen, and hide that.
    auto channel = connection.Running(/*prefer_own=*/false);
    if (!channel.ok() && !client::IsFrozen(channel.status())) channel = connection.Reach();
    const auto status = channel.ok() ? (*channel)->GetStatus({}) : channel.status();
    CheckSockets(channel.ok() ? (*channel)->address() : "");
    if (!status.ok()) {
      if (options_.address.empty() && !client::IsFrozen(status.status())) CheckOwnNvrtc();
      Fail("daemon", Message(status.status()));
      CheckDriver(nullptr);
      return false;
    }
    CheckDaemon(*status);
    for (const v1::Finding& finding : status->findings()) {
      if (finding.failing()) {
        Fail(finding.part(), finding.text());
      } else {
        Note(finding.part(), finding.text());
      }
    }
    CheckDriver(&*status);
    CheckCompile(**channel, *status);
    if (const auto after = StatusOnceWritten(**channel); after.ok()) {
      CheckCache(after->disk_cache());
      CheckRemote(*after);
    }
    return !failed_;
  }

 private:
  static void Say(std::string_view verdict, std::string_view part, std::string_view text) {
    for (; !text.empty(); verdict = part = "") {
      const std::string_view line = text.substr(0, text.find('\n'));
      fmt::print("{:<5} {:<8} {}\n", verdict, part, Printable(line));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
    }
    std::fflush(stdout);
  }
  static void Pass(std::string_view part, std::string_view text) { Say("ok", part, text); }
  // Something works less well than it could.
  static void Note(std::string_view part, std::string_view text) { Say("note", part, text); }
  void Fail(std::string_view part, std::string_view text) {
    failed_ = true;
    Say("FAIL", part, text);
  }

  void CheckSockets(const std::string& in_use) {
    if (!in_use.empty()) Pass("socket", in_use);
    const fs::path& system = options_.system_socket;
    if (!options_.address.empty() || in_use == "unix:" + system.string()) return;
    if (const std::string address = "unix:" + system.native(); client::RecallFrozen(address)) {
      const absl::Status status = client::Channel::Connect(address, {}).status();
      if (!in_use.empty() && client::IsFrozen(status)) Fail("system", Message(status));
    } else if (!system.empty() && (access(system.c_str(), W_OK) == 0 || errno != ENOENT)) {
      const bool shut_out = access(system.c_str(), W_OK) != 0;
      Note("socket",
           fmt::format("the system service at {} is not used: {}", system.string(),
                       shut_out ? "you may not open it; run `sudo usermod -aG kcd $USER`, and log "
                                  "in again"
                                : "it does not answer; see `systemctl status kcd`"));
    }
    const absl::StatusOr<fs::path> folder = UserFolder();
    const std::string runtime = VariableOrEmpty("XDG_RUNTIME_DIR");
    if (!folder.ok()) {
      Fail("socket", Message(folder.status()));
    } else if (!runtime.empty() && access(runtime.c_str(), F_OK) != 0) {
      Note("runtime", fmt::format("XDG_RUNTIME_DIR is {}, which has gone, so kcd uses {}", runtime,
                                  folder->native()));
    }
  }

  void CheckOwnNvrtc() {
    if (const absl::StatusOr<fs::path> nvrtc = FindNvrtc(); nvrtc.ok()) {
      Note("nvrtc", fmt::format("found {}, but no daemon has tried it", nvrtc->string()));
    } else {
      Fail("nvrtc", Message(nvrtc.status()));
    }
  }

  static void CheckDaemon(const v1::GetStatusResponse& status) {
    if (status.kcd_version() == kVersion) {
      Pass("daemon", fmt::format("kcd {}, pid {}", kVersion, status.pid()));
    } else {
      Note("daemon", fmt::format("it is kcd {} and this client is {}; upgrade the older one",
                                 status.kcd_version(), kVersion));
    }
    if (status.sandbox() == "landlock+seccomp") {
      Pass("sandbox", status.sandbox());
    } else {
      Note("sandbox",
           fmt::format("{}; for the whole sandbox use Linux 5.13 or later, with `landlock` "
                       "in its lsm= list, and let a container make Landlock's calls",
                       status.sandbox()));
    }
    if (status.header_folders().empty()) {
      Note("headers",
           "your own CUDA source cannot include the toolkit's headers; install the toolkit or "
           "`nvidia-cuda-runtime` beside NVRTC, or give the daemon --cuda-headers");
    } else {
      Pass("headers", status.header_folders(0));
    }
  }

  void CheckDriver(const v1::GetStatusResponse* status) {
    const auto first = client::FindDevice(0);
    if (!first.ok()) {
      Note("driver", fmt::format("{}; kernels compile for a named target, but to run them install "
                                 "NVIDIA's driver and check CUDA_VISIBLE_DEVICES",
                                 Message(first.status())));
      return;
    }
    for (auto device = first; device.ok(); device = client::FindDevice((*device)->ordinal + 1)) {
      const client::Device& gpu = **device;
      const std::string target = TargetForDevice(gpu.sm).Name();
      const int version = gpu.driver->version;
      const std::string what = fmt::format("CUDA {}.{} on cuda:{} ({}, {})", version / 1000,
                                           version % 1000 / 10, gpu.ordinal, gpu.name, target);
      if (status && std::cmp_less(version, status->compiler().min_driver_version())) {
        Fail("driver", fmt::format("{} is too old for NVRTC {}; upgrade it, or set KCD_NVRTC to an "
                                   "NVRTC {}",
                                   what, status->compiler().version(), version / 1000));
      } else if (status && std::ranges::count(status->targets(), target) == 0) {
        Fail("driver", fmt::format("{} is unknown to NVRTC {}; set KCD_NVRTC to one that knows it",
                                   what, status->compiler().version()));
      } else {
        Pass("driver", what);
      }
    }
  }

  // A kernel that no cache has, so that both the compiler and the disk are tried.
  void CheckCompile(const client::Channel& channel, const v1::GetStatusResponse& status) {
    v1::CompileKernelRequest request;
    if (!status.targets().empty()) request.set_target(*status.targets().rbegin());
    v1::Tensor& tensor = *request.add_tensors();
    tensor.set_name("x");
    tensor.set_dtype("int64");
    const auto began = std::chrono::system_clock::now();
    request.mutable_pointwise()->set_code(
        fmt::format("out = x + {}", began.time_since_epoch().count()));
    request.mutable_pointwise()->add_outputs("out");
    const auto response = channel.Compile(request, {});
    const std::chrono::duration<double, std::milli> time = std::chrono::system_clock::now() - began;
    const std::string& version = status.compiler().version();
    if (response.ok() && response->has_artifact()) {
      Pass("nvrtc", fmt::format("{} compiled a kernel in {:.0f} ms", version, time.count()));
    } else {
      Fail("nvrtc", fmt::format("{} cannot compile a trivial kernel; install it again, or name "
                                "another in KCD_NVRTC\n{}",
                                version,
                                response.ok() ? std::string_view(response->failure().message())
                                              : Message(response.status())));
    }
  }

  void CheckCache(const v1::CacheStatus& cache) {
    if (cache.problem().empty()) {
      Pass("cache", fmt::format("{} holds {} of {}", cache.folder(), FormatBytes(cache.bytes()),
                                FormatBytes(cache.capacity_bytes())));
    } else {
      Fail("cache", fmt::format("{}; mend that, or start the daemon with another KCD_CACHE_DIR",
                                cache.problem()));
    }
  }

  void CheckRemote(const v1::GetStatusResponse& status) {
    const v1::RemoteCacheStatus& remote = status.remote_cache();
    if (!status.has_remote_cache()) {
      if (!VariableOrEmpty("KCD_REMOTE_CACHE").empty()) {
        Note("remote",
             "this daemon was started without KCD_REMOTE_CACHE; run `kcdctl stop` if it is your "
             "own, or else set remote-cache in its config file");
      }
    } else if (!remote.problem().empty()) {
      Fail("remote",
           fmt::format("{}: {}\nkernels are compiled here meanwhile; check that server and "
                       "the daemon's --remote-* settings",
                       remote.address(), remote.problem()));
    } else if (remote.signing()) {
      Pass("remote", fmt::format("{}, signed", remote.address()));
    } else {
      Note("remote", fmt::format("whoever can write to {} chooses the code that you run; give the "
                                 "daemons --remote-signing-key-file",
                                 remote.address()));
    }
  }

  const client::Options& options_;
  bool failed_ = false;
};

}  // namespace

absl::Status Doctor(const client::Options& options) {
  KCD_ASSIGN_OR_RETURN(const auto connection, client::Connection::Create(options));
  return Examination(options).Run(*connection) ? absl::OkStatus()
                                               : absl::FailedPreconditionError("");
}

}  // namespace kcd::cli
