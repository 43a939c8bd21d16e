// All of the daemon's threads but gRPC's, whose locks ThreadSanitizer cannot see. tests/fleet runs
// this too, with KCD_REMOTE_CACHE.

#include <array>
#include <atomic>
#include <future>
#include <optional>
#include <thread>

#include "base/file.h"
#include "daemon/request/builder.h"
#include "daemon/store/cache_upkeep.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

namespace fs = std::filesystem;

constexpr int kClients = 8;
constexpr int kKernels = 50;

Settings WithStandIn(const ScratchFolder& folder) {
  const std::array words = {"kcd", "--workers=4", "--worker-compiles=5"};
  Settings settings = std::get<Settings>(Must(ParseSettings(words.size(), words.data())));
  settings.nvrtc = folder / "libnvrtc.so.13";
  settings.worker_program = KCD_BINARY_DIR "/bin/kcd-worker";
  for (const fs::path& copy : {settings.nvrtc, folder / "libnvrtc-builtins.so.13.0"}) {
    fs::copy_file(KCD_BINARY_DIR "/tests/libstand_in_nvrtc.so", copy);
  }
  Must(WriteFileAtomically(folder / "compiles", ""));
  Must(WriteFileAtomically(folder / "order", "succeed"));
  return settings;
}

// Asks for every kernel, a few at a time, and gives up on some. Returns the wrong answers' number.
int AskForAll(Builder& builder, int client) {
  int wrong = 0;
  std::vector<std::future<bool>> answers;
  for (int i = 0; i < kKernels; ++i) {
    const int number = (i + client / 2 * 7) % kKernels;
    const bool gives_up = (number + client) % 3 == 0;
    v1::CompileKernelRequest request;
    request.set_target("sm_90a");
    request.mutable_source()->set_code(fmt::format("#include <a.h>\nkernel {};", number));
    request.mutable_call()->set_background(client % 2 == 0);
    const std::string bytes = request.SerializeAsString();
    const auto right = std::make_shared<std::promise<bool>>();
    answers.push_back(right->get_future());
    const auto call = builder.Start(
        {bytes.size(), [bytes] { return std::string(bytes); }, /*from_owner=*/true},
        std::to_string(client), /*ahead_of_need=*/false, [=](const absl::StatusOr<Blob>& blob) {
          // The stand-in's image is the source and then the options.
          right->set_value(blob.ok() ? (*blob)->find(fmt::format(" {};--gpu", number)) !=
                                           std::string::npos
                                     : gives_up && absl::IsCancelled(blob.status()));
        });
    if (gives_up) builder.Cancel(call);
    if (i % 5 == 0) answers.back().wait();
  }
  for (std::future<bool>& answer : answers) wrong += answer.get() ? 0 : 1;
  return wrong;
}

TEST_CASE("Threads that ask, cancel and watch get their own kernels, each compiled once",
          "[threads]") {
  // protobuf makes this at its first use, behind a guard that ThreadSanitizer cannot see.
  google::protobuf::UnknownFieldSet::default_instance();
  const ScratchFolder folder;
  const ScopedVariable runtime("XDG_RUNTIME_DIR", folder.path());
  const Settings settings = WithStandIn(folder);
  EventLoop loop;
  ThreadPool threads(4);
  MemoryStore memory(settings.memory_cache_size);
  CacheFolder disk(folder / "cache", 64 << 10);
  ModuleCache modules(memory, disk.modules, settings.ready_dir, settings.remote.Trust());
  Catalog catalog(disk);
  RemoteCache remote(loop, settings);
  std::optional<Toolchain> toolchain;
  HostToolchain host_toolchain("", memory);
  ToolkitHeaders headers({}, memory);
  PopularRequests popular(memory, "build");
  Timeline timeline;
  Metrics metrics;
  const auto on_hello = [&](const worker::Hello& hello) {
    if (!toolchain) toolchain = Must(Toolchain::Identify(hello, memory));
    return true;
  };
  Dispatcher dispatcher(loop, settings, {modules, remote, threads}, timeline, metrics,
                        {.on_hello = on_hello, .on_broken = [](auto& why) { Must(why); }});
  loop.RunUntil([&] { return toolchain.has_value(); });
  PlanningThreads planning(threads, threads);
  QueuedBytes queued_bytes(settings.max_queue);
  Builder builder({loop,
                   planning,
                   ResponseMemo(memory),
                   {settings, *toolchain, host_toolchain, headers},
                   modules,
                   catalog,
                   queued_bytes,
                   dispatcher,
                   popular,
                   timeline,
                   metrics});

  std::atomic<int> wrong = 0;
  int finished = 0;
  v1::GetStatusResponse status;
  {
    std::array<std::jthread, kClients> clients;
    for (int client = 0; client < kClients; ++client) {
      clients[client] = std::jthread([&, client] {
        wrong += AskForAll(builder, client);
        v1::GetTraceResponse trace;
        timeline.Describe(trace);
        popular.Save();
        if (RemoteStore* store = remote.store()) {
          const Digest key = Sha256Of("table");
          store->Put(key, MakeBlob("records"));
          if (const Blob value = store->Get(key); value && *value != "records") ++wrong;
        }
        wrong += static_cast<int>(CacheUpkeep(memory, disk).Verify([] { return false; }).damaged());
        loop.Post([&] { ++finished; });
      });
    }
    loop.RunUntil([&] {
      status.Clear();
      dispatcher.Describe(status);
      remote.Describe(status);
      return finished == kClients;
    });
  }
  threads.Join();
  CHECK(wrong == 0);
  CHECK(status.compiles() <= kKernels);
  CHECK(status.compiles() + status.remote_cache().hits() >= kKernels);
}

}  // namespace
}  // namespace kcd::test
