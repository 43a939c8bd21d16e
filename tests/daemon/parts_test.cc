// The daemon's parts that need no process. tests/e2e and tests/faults drive the whole.

#include <chrono>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/units.h"
#include "cache/memory_store.h"
#include "daemon/monitor/timeline.h"
#include "daemon/request/request_check.h"
#include "daemon/runtime/machine.h"
#include "daemon/settings/settings.h"
#include "daemon/store/popular.h"
#include "daemon/toolchain/toolchain.h"
#include "daemon/worker/protocol.h"
#include "daemon/worker/ptxas_log.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

void Write(const fs::path& path, std::string_view text) {
  fs::create_directories(path.parent_path());
  Must(WriteFileAtomically(path, text));
}

absl::StatusOr<Settings> Parse(std::vector<const char*> words) {
  words.insert(words.begin(), "kcd");
  KCD_ASSIGN_OR_RETURN(auto parsed, ParseSettings(static_cast<int>(words.size()), words.data()));
  return std::get<Settings>(std::move(parsed));
}

TEST_CASE("Sizes and durations read as people write them") {
  for (const char* text : {"1536M", "1.5G", "1.5 GiB", "1536mb", "1610612736", "1572864K"}) {
    CHECK(Must(ParseSize(text)) == uint64_t{1536} << 20);
  }
  for (const char* text : {"", "G", "-1G", "1X", "1GG", "1,5G", "nan", "inf", "99999999999T"}) {
    CHECK_THAT(Failure(ParseSize(text)), Has("is not a size"));
  }
  for (const char* text : {"90", "90s", "1m30s", "1.5m", "1min 30sec", "90000MS"}) {
    CHECK(Must(ParseDuration(text)) == 90s);
  }
  for (const char* text : {"", "-1s", "soon", "inf", "9999999h"}) {
    CHECK_THAT(Failure(ParseDuration(text)), Has("is not a duration"));
  }
}

TEST_CASE("A flag wins over a variable, and that over the config file") {
  const ScratchFolder folder;
  const fs::path config = folder / "kcd.conf";
  Write(config, "workers = 3\nmax-queue = 3\nmin-workers = 3\ntarget = sm_80\nshared = yes\n");
  const ScopedVariable workers("KCD_WORKERS", "5"), queue("KCD_MAX_QUEUE", "5"),
      targets("KCD_TARGET", "8.6, SM_90");
  const Settings settings = Must(Parse({"--config", config.c_str(), "--workers=7"}));
  CHECK(settings.workers == 7);
  CHECK(settings.max_queue == 5);
  CHECK(settings.min_workers == 3);
  CHECK(settings.targets == std::vector<Target>{{86, false}, {90, true}});
  CHECK(settings.shared);
  CHECK(settings.compile_timeout == 120s);
}

TEST_CASE("A config file reads the same with a mark, CRLF, odd spaces, quotes and comments") {
  const ScratchFolder folder;
  const ScopedVariable home("HOME", "/home/u"), config("KCD_CONFIG", folder / "kcd.conf");
  Write(folder / "kcd.conf",
        "\xef\xbb\xbf# Mine\r\n\r\n  Cache_Size=2G  # Small\r\n"
        "prefetch = \"/a #1, b\" # Odd\r\nprefetch\u00a0=\u00a0 ~/c#d\u00a0");
  const Settings settings = Must(Parse({}));
  CHECK(settings.cache_size == uint64_t{2} << 30);
  CHECK(settings.prefetch == std::vector<fs::path>{"/a #1, b", "/home/u/c#d"});
}

TEST_CASE("A wrong setting is refused with where it came from") {
  const ScratchFolder folder;
  const fs::path config = folder / "kcd.conf";
  const auto from_file = [&](std::string_view text) {
    Write(config, text);
    return Failure(Parse({"--config", config.c_str()}));
  };
  CHECK_THAT(from_file("\nwrokers = 2"),
             Has("kcd.conf:2: unknown setting `wrokers`; did you mean `workers`?"));
  CHECK_THAT(from_file("cache-size = big"), Has("kcd.conf:1: cache-size: `big` is not a size"));
  CHECK_THAT(from_file("workers 2"), Has("kcd.conf:1: expected `name = value`"));
  CHECK_THAT(from_file("workers = 2\nworkers = 3"), Has("kcd.conf:2: workers is set twice"));
  CHECK_THAT(from_file("nvrtc = 'open"), Has("kcd.conf:1: the quote is not closed"));
  CHECK_THAT(Failure(Parse({"--workers", "0"})), Has("--workers: `0` is not a whole number"));
  CHECK_THAT(Failure(Parse({"--compile-timeout", "0s"})), Has("must be more than 0"));
  CHECK_THAT(Failure(Parse({"--listen", "nowhere"})), Has("write unix:PATH or HOST:PORT"));
  CHECK_THAT(Failure(Parse({"--fast"})), Has("--fast"));
  const ScopedVariable variable("KCD_SHARED", "maybe");
  CHECK_THAT(Failure(Parse({})), Has("KCD_SHARED: `maybe`"));
}

TEST_CASE("No mistake in a setting shows the remote cache's password") {
  const ScratchFolder folder;
  const fs::path config = folder / "kcd.conf";
  const std::string url = "redis://u:zebra" + std::string(200, 'x') + "=zebra@host";
  for (const std::string& line :
       {"remote-cache " + url, "remote-cache: " + url, url, "remote-cache = " + url + ":0",
        "remote-cache = '" + url, std::string("remote-cache = 'redis://:a'zebra@host'")}) {
    Write(config, line);
    CHECK_THAT(Failure(Parse({"--config", config.c_str()})), Has("kcd.conf:1") && !Has("zebra"));
  }
  CHECK_THAT(Failure(Parse({"--remote-cash", url.c_str()})), Has("host") && !Has("zebra"));
  for (const auto& [name, value] :
       Must(Parse({"--remote-cache", url.c_str(), "--remote-trust-writers"})).shown) {
    CHECK_THAT(value, !Has("zebra"));
  }
}

TEST_CASE("A signing key reads the same however it was saved, and a weak one is refused") {
  const ScratchFolder folder;
  const fs::path file = folder / "key";
  const auto parse = [&](const std::string& text) {
    Write(file, text);
    return Parse({"--remote-cache=redis://host", "--remote-signing-key-file", file.c_str()});
  };
  const std::string key(32, 'k');
  for (const std::string& text : {key, key + "\n", "\xef\xbb\xbf " + key + "\r\n\r\n"}) {
    CHECK(Must(parse(text)).remote.secrets == std::vector{key});
  }
  CHECK_THAT(Failure(parse("zebra")), Has("openssl rand") && !Has("zebra"));
  CHECK_THAT(Failure(parse("\n")), Has("one line of text"));
  CHECK_THAT(Failure(parse(key + "\n" + key)), Has("one line of text"));
}

TEST_CASE("A cgroup's quota of one CPU, at any level and in either version, leaves one") {
  const ScratchFolder root;
  const size_t unconfined = UsableCpus(root.path());
  const fs::path groups = root / "sys/fs/cgroup";
  Write(root / "proc/self/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/old\n0::/jobs/mine\n");
  Write(groups / "jobs/mine/cpu.max", "max 100000\n");
  Write(groups / "cpu/old/cpu.cfs_quota_us", "-1\n");
  Write(groups / "cpu/old/cpu.cfs_period_us", "100000\n");
  Write(groups / "other/cpu.max", "100000 100000\n");
  CHECK(UsableCpus(root.path()) == unconfined);

  SECTION("its own") { Write(groups / "jobs/mine/cpu.max", "100000 100000\n"); }
  SECTION("its parent's, rounded up") { Write(groups / "jobs/cpu.max", "20000 100000\n"); }
  SECTION("a container's") { Write(groups / "cpu.max", "100000 100000\n"); }
  SECTION("version 1") { Write(groups / "cpu/old/cpu.cfs_quota_us", "100000\n"); }
  CHECK(UsableCpus(root.path()) == 1);
}

TEST_CASE("Frames survive any split, and a wild length is refused before its bytes come") {
  worker::Order sent, received;
  sent.set_target("sm_80");
  const std::string frame = worker::EncodeFrame(sent);
  for (size_t split = 0; split < frame.size(); ++split) {
    worker::FrameReader reader;
    reader.Append(frame.substr(0, split));
    REQUIRE_FALSE(Must(reader.Next(received)));
    reader.Append(frame.substr(split) + frame);
    for (const bool whole : {true, true, false}) REQUIRE(Must(reader.Next(received)) == whole);
    REQUIRE(received.target() == "sm_80");
  }
  worker::FrameReader reader;
  reader.Append("\xff\xff\xff\xff");
  CHECK(absl::IsDataLoss(reader.Next(received).status()));
}

TEST_CASE("Each kernel gets its own resources from the log, and the times go") {
  const std::string stable =
      "ptxas info    : Compiling entry function 'second' for 'sm_90a'\n"
      "ptxas info    : Function properties for second\n"
      "    16 bytes stack frame, 8 bytes spill stores, 12 bytes spill loads\n"
      "ptxas info    : Used 168 registers, used 1 barriers, 1024 bytes smem, 360 bytes cmem[0]\n"
      "ptxas info    : Function properties for helper\n"
      "    99 bytes stack frame, 99 bytes spill stores, 99 bytes spill loads\n"
      "ptxas info    : Compiling entry function 'first' for 'sm_90a'\n"
      "ptxas info    : Used 8 registers";
  CHECK(worker::StableLog("ptxas info    : Compile time = 3.1 ms\n" + stable) == stable);
  const auto kernels = worker::ParseResources(stable);
  REQUIRE(kernels.size() == 2);
  CHECK(kernels[0].ShortDebugString() == R"(symbol: "first" registers: 8)");
  CHECK(kernels[1].ShortDebugString() ==
        R"(symbol: "second" registers: 168 stack_bytes: 16 spill_store_bytes: 8 )"
        "spill_load_bytes: 12 static_shared_bytes: 1024");
}

TEST_CASE("An unknown enum value is refused with its path") {
  v1::Artifact artifact;
  artifact.mutable_plan()->add_tensors();
  v1::TensorOperand& tensor = *artifact.mutable_plan()->add_tensors();
  Must(CheckAllKnown(artifact));
  tensor.GetReflection()->SetEnumValue(&tensor, tensor.GetDescriptor()->FindFieldByName("access"),
                                       77);
  CHECK_THAT(Failure(CheckAllKnown(artifact)),
             Has("plan.tensors[1].access: value 77 of Access is unknown"));
}

TEST_CASE("A client that is too old for a plan is told to upgrade") {
  v1::CallOptions options;
  Must(CheckPlanVersion(2, options));
  options.set_plan_version(1);
  Must(CheckPlanVersion(1, options));
  CHECK_THAT(Failure(CheckPlanVersion(2, options), absl::StatusCode::kFailedPrecondition),
             Has("version 2, but the client runs up to 1; upgrade the client"));
}

Toolchain ToolchainOf(const fs::path& library, Store& memo) {
  worker::Hello hello;
  hello.set_recipe(worker::kRecipe);
  worker::LoadedFile& file = *hello.add_files();
  file.set_path(library);
  file.set_stamp(worker::FileStamp(library));
  return Must(Toolchain::Identify(hello, memo));
}

TEST_CASE("A fingerprint follows the contents of the compiler's files, and is computed once") {
  const ScratchFolder folder;
  MemoryStore memo(1 << 20);
  const auto fingerprint = [&](const char* name) {
    return ToolchainOf(folder / name, memo).compiler().fingerprint();
  };
  Write(folder / "a", "one");
  Write(folder / "b", "one");
  const std::string before = fingerprint("a");
  CHECK(fingerprint("b") == before);
  CHECK(fingerprint("a") == before);
  CHECK(memo.Stats().hits == 1);

  const auto modified = fs::last_write_time(folder / "a");
  Write(folder / "a", "two");
  fs::last_write_time(folder / "a", modified);
  CHECK(fingerprint("a") != before);
}

TEST_CASE("Any change to a template, an option, the target or the compiler changes the key") {
  const ScratchFolder folder;
  MemoryStore memo(1 << 20);
  Write(folder / "old", "old");
  Write(folder / "new", "new");
  const Toolchain toolchain = ToolchainOf(folder / "old", memo);

  v1::ModuleInputs base;
  base.mutable_source()->set_text("source");
  base.add_headers()->set_name("ab");
  base.mutable_headers(0)->set_text("c");
  std::set<Digest> keys = {ModuleKey(base, "sm_80", toolchain.compiler()),
                           ModuleKey(base, "sm_86", toolchain.compiler()),
                           ModuleKey(base, "sm_80", ToolchainOf(folder / "new", memo).compiler())};
  const std::vector<std::function<void(v1::ModuleInputs&)>> edits = {
      [](auto& inputs) { inputs.mutable_source()->set_name("k.cu"); },
      [](auto& inputs) { inputs.mutable_source()->set_text("other"); },
      [](auto& inputs) { inputs.mutable_headers(0)->set_text("d"); },
      [](auto& inputs) { inputs.mutable_headers(0)->set_name("b"); },
      [](auto& inputs) { inputs.add_options(""); },
      [](auto& inputs) { inputs.add_options("-G"); },
      [](auto& inputs) { inputs.add_name_expressions("-G"); },
      [](auto& inputs) { inputs.set_toolkit_headers("-G"); },
      [](auto& inputs) { inputs.set_ptx(true); },
      [](auto& inputs) { inputs.set_generated(true); },
      [](auto& inputs) { inputs.mutable_assembly(); },
      [](auto& inputs) { inputs.mutable_assembly()->set_ptx("a"); },
      [](auto& inputs) { inputs.mutable_assembly()->set_assembler("a"); },
      [](auto& inputs) { inputs.mutable_assembly()->add_parts()->set_text("a"); },
      [](auto& inputs) { inputs.mutable_tree()->set_latin1_code(true); },
      [](auto& inputs) { inputs.mutable_tree()->add_include_folders("-G"); },
      [](auto& inputs) { inputs.mutable_tree()->add_files(); },
      [](auto& inputs) { inputs.mutable_tree()->add_files()->set_path("a"); },
      [](auto& inputs) { inputs.mutable_tree()->add_files()->set_text("a"); },
      [](auto& inputs) { inputs.mutable_tree()->add_files()->set_link("a"); },
      [](auto& inputs) { inputs.mutable_tree()->add_files()->set_latin1(true); },
      [](auto& inputs) {
        inputs.mutable_headers(0)->set_name("a");
        inputs.mutable_headers(0)->set_text("bc");
      },
      [](auto& inputs) {
        inputs.clear_headers();
        inputs.add_options("ab");
        inputs.add_options("c");
      },
  };
  for (const auto& edit : edits) {
    v1::ModuleInputs inputs = base;
    edit(inputs);
    keys.insert(ModuleKey(inputs, "sm_80", toolchain.compiler()));
  }
  CHECK(keys.size() == 3 + edits.size());
  // A new field must go into the key too.
  CHECK(v1::ModuleInputs::descriptor()->field_count() == 9);
  CHECK(v1::Assembly::descriptor()->field_count() == 3);
  CHECK(v1::SourceTree::descriptor()->field_count() == 3);
  CHECK(v1::TreeFile::descriptor()->field_count() == 4);
  CHECK(v1::SourceFile::descriptor()->field_count() == 2);
}

TEST_CASE("A full timeline keeps its latest spans, in order") {
  Timeline timeline;
  for (size_t i = 0; i < Timeline::kKept + 7; ++i) {
    timeline.Record("track", std::to_string(i), Clock::now(), std::string(100, 'x'));
  }
  v1::GetTraceResponse trace;
  timeline.Describe(trace);
  REQUIRE(trace.spans_size() == 20'000);
  CHECK(trace.spans(0).name() == "7");
  CHECK(trace.spans(19'999).name() == "20006");
  CHECK(trace.spans(0).detail() == std::string(39, 'x'));
}

TEST_CASE("The most used requests outlast a flood of others, and are stale until rebuilt") {
  MemoryStore store(1 << 24);
  PopularRequests first(store, "old");
  const auto use = [&](const std::string& request, int times) {
    for (int i = 0; i < times; ++i) first.NoteUse(Sha256Of(request), request);
  };
  use("often", 1000);
  for (int i = 0; i < 3000; ++i) use(std::to_string(i), 1);
  use("twice", 2);
  use(std::string(PopularRequests::kMaxRequestBytes + 1, 'x'), 5);
  first.Save();
  CHECK(PopularRequests(store, "old").Stale().empty());

  PopularRequests interrupted(store, "new");
  interrupted.NoteUse(Sha256Of("once"), "once");
  interrupted.Save();
  PopularRequests second(store, "new");
  CHECK(second.Stale() == std::vector<std::string>{"often", "twice"});
  second.MarkRebuilt();
  second.Save();
  CHECK(PopularRequests(store, "new").Stale().empty());
}

TEST_CASE("The list of requests that the first version saved can still be read") {
  MemoryStore store(1 << 20);
  const std::string entry = "\x0a\x20" + std::string(32, 'k') + "\x12\x03req\x18\x05";
  store.Put(Sha256Of("popular requests"), MakeBlob("\x0a\x03old\x12\x29" + entry));
  CHECK(PopularRequests(store, "new").Stale() == std::vector<std::string>{"req"});
}

}  // namespace
}  // namespace kcd::test
