#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>
#include <system_error>

#include "base/process_limits.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cli/bundle/commands.h"
#include "client/cli/commands.h"
#include "client/cli/repro/commands.h"
#include "client/cli/support/declare.h"
#include "client/cli/support/output.h"
#include "client/cli/tuning/tune.h"
#include "client/cpp/connection/relay.h"
#include "proto/support/target.h"

namespace kcd::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kUsage = 2;
constexpr int kNoDaemon = 3;

constexpr const char* kNotes = R"(
Results go to stdout, and errors and warnings to stderr. The exit status is 0 for
success, 1 for a failure, 2 for wrong usage, and 3 if there is no daemon.

A request file is a kcd.v1.CompileKernelRequest in UTF-8, UTF-16 or UTF-32. Under an
unknown name, such as /dev/stdin, text that starts with { is JSON. In JSON output,
fields have the names of the .proto files, 64-bit integers are numbers, and a field that
is at its default is present.)";

constexpr const char* kCompileNotes = R"(
A bad file does not stop the others. Without -o, only the cache is filled. In a folder,
each artifact is NAME.kcd. --json prints `file`, `sha256` and `served_from`, which is
compiled, joined, remote, disk or memory.

CUDA source is compiled as NVRTC would in the file's folder. kcdctl sends every file
that may be included, and evaluates no #if. Messages call an -I outside that folder -I1,
-I2 and so on. A name that macros join is followed through at most 12 folders and 4
"..". If a header of a remote daemon's toolkit includes a file under -I, include that
file yourself, under #if 0.)";

constexpr const char* kRunNotes = R"(
Prints each output's shape, range and mean. After a fault, nothing is saved.

An input may have any shape of the request's rank, and is converted to its dtype. One
that is not given gets the same random values at each run: normal floats, or integers
from 1 to 7. A scalar with no value and no default is 1. bfloat16 and float8 outputs are
saved as float32, and inputs may have the raw elements that ml_dtypes saves.)";

constexpr const char* kBenchNotes = R"(
Prints the median, least and greatest time of a launch, over half a second. Caches are
not cleared in between. GB/s counts each element once, or twice if it is changed in
place, and attention's TFLOP/s counts the scores that the mask keeps. For attention with
`sequences`, pass real tables with --in.

--json prints `file`, `target`, the median `seconds`, `bytes` and `operations`.)";

constexpr const char* kInspectNotes = R"(
A guard that "refuses" shows its error. One that "assumes" shows a condition without
which a client asks for another variant. v12 stands for plan.values[12].

--json prints `sha256` and the Artifact or Bundle message, without code and logs. --dump
writes MODULE.cubin (or .ptx or .so), .cu (or .cc), .log and MODULE.include/, or a
bundle's artifacts as 0.kcd, 1.kcd and so on.)";

constexpr const char* kMaskNotes = R"(
Sparsity is the share of blocks that attention skips. Past 32 blocks on a side, a cell
stands for several. A very large mask is drawn from a sample, and says so.)";

constexpr const char* kPrefetchNotes = R"(
A folder is searched at every depth for .json, .textproto and .txtpb files, leaving out
names that start with a dot. A .cu file is compiled only if it is named itself.)";

struct Options {
  client::Options connection = client::Options::FromEnvironment();
  CompileOptions compile;
  PrefetchOptions prefetch;
  RunOptions run;
  BenchOptions bench;
  InspectOptions inspect;
  MaskOptions mask;
  bool status_json = false;
  TopOptions top;
  std::string trace_file;
  CacheOptions cache;
  Actions actions;
};

void DeclareSourceFlags(CLI::App& compile, CompileOptions& options) {
  const auto add = [&](const char* flag, auto& into, const char* type, const char* help) {
    return compile.add_option(flag, into, help)->type_name(type)->allow_extra_args(false);
  };
  add("-I,--include", options.include_folders, "DIR", "Look for CUDA source's headers here too")
      ->check(CLI::ExistingDirectory.description(""));
  add("--name", options.name_expressions, "EXPRESSION", "A kernel to instantiate, as 'f<float>'");
  add("--option", options.nvrtc_options, "OPTION", "For NVRTC, as --option=--fmad=false");
  compile.add_flag("--ptx", options.ptx, "Compile CUDA source to PTX, and not to a cubin");
}

void DeclareUpkeep(CLI::App& app, Options& options) {
  app.add_subcommand("top", "Watch the daemon's jobs")
      ->add_flag("--once", options.top.once, "Print one picture, as when stdout is no terminal");
  app.add_subcommand("trace", "Write the daemon's latest work as a timeline for Perfetto")
      ->add_option("-o,--output", options.trace_file, "Default: stdout")
      ->type_name("FILE");
  app.add_subcommand("doctor", "Check NVRTC, the driver, the socket and the cache")
      ->footer("It starts your daemon if none runs. The exit status is 1 if any check fails.");

  CLI::App& cache = *app.add_subcommand("cache", "List, verify or prune the daemon's disk cache");
  cache.require_subcommand(1)->add_flag("--json", options.cache.json, "Print JSON");
  const auto add_action = [&](const char* name, const char* help) -> CLI::App& {
    return *cache.add_subcommand(name, help)->callback([&options, name] {
      options.cache.action = name;
    });
  };
  add_action("list", "Show the entries that were used last")
      .add_option("--limit", options.cache.limit, "How many")
      ->check(CLI::Range(0, 10'000))
      ->capture_default_str();
  add_action("verify", "Read every entry, and remove those that are damaged")
      .footer("The exit status is 1 if any was damaged.");
  CLI::App& prune = add_action("prune", "Remove the entries that were used least recently");
  prune.add_option("--max-size", options.cache.max_size, "The most to keep, such as 2G, or 0")
      ->type_name("SIZE");
  prune.add_option("--unused-for", options.cache.unused_for, "Such as 720h")->type_name("DURATION");
  prune.require_option(1, 2);
}

void Declare(CLI::App& app, Options& options) {
  app.set_version_flag("--version", fmt::format("kcdctl {}", kVersion));
  app.add_option(
         "--address", options.connection.address,
         "unix:PATH, HOST:PORT or tls:HOST:PORT. Default: KCD_ADDRESS, the system service, or "
         "your own daemon")
      ->type_name("ADDRESS");
  app.require_subcommand(0, 1)->fallthrough();

  CLI::App& compile = *app.add_subcommand("compile", "Compile request files, all at once");
  compile.add_option("FILE", options.compile.files, ".json, .textproto or .cu")->required();
  compile.add_option("--target", options.compile.target, kTargetHelp);
  compile
      .add_option("-o,--output", options.compile.output,
                  "The artifact's file, or a folder for several")
      ->type_name("PATH");
  compile.add_flag("--no-cache", options.compile.no_cache, "Neither read nor write any cache");
  compile.add_flag("--json", options.compile.json, "Print a line of JSON for each file");
  DeclareSourceFlags(compile, options.compile);

  AddAssignments(AddTrial(app, "run", "Run a request or an artifact", options.run), "--out",
                 options.run.outputs, "FILE.npy", "Where to save an output");
  AddTrial(app, "bench", "Time a request or an artifact", options.bench.run)
      .add_flag("--json", options.bench.json, "Print JSON");

  CLI::App& inspect = *app.add_subcommand("inspect", "Show what an artifact or a bundle holds");
  inspect.add_option("ARTIFACT", options.inspect.file, "From compile -o, or a bundle")->required();
  inspect.add_flag("--json", options.inspect.json, "Print JSON");
  inspect
      .add_option("--dump", options.inspect.dump, "Write each module's cubin, source and log here")
      ->type_name("DIR");

  CLI::App& mask = *app.add_subcommand("mask", "Draw the blocks that a request's mask keeps");
  mask.add_option("FILE", options.mask.file, "A request with a mask_mod")->required();
  AddAssignments(mask, "--in", options.mask.inputs, "FILE.npy", "A tensor that the mask reads");
  AddAssignments(mask, "--scalar", options.mask.scalars, "VALUE", "A scalar's value");
  mask.add_option("--batch", options.mask.batch, "The `b` to draw. Default: 0");
  mask.add_option("--head", options.mask.head, "The `h` to draw. Default: 0");

  CLI::App& prefetch = *app.add_subcommand("prefetch", "Fill the cache, behind other callers");
  prefetch.add_option("PATH", options.prefetch.paths, "Request files, or folders of them")
      ->required();
  prefetch
      .add_option("--target", options.prefetch.targets,
                  "For requests that name none; repeatable. Default: this machine's GPU")
      ->allow_extra_args(false);

  app.add_subcommand("status", "Show the daemon's workers, caches and counts")
      ->add_flag("--json", options.status_json, "Print `address` and a GetStatusResponse");
  app.add_subcommand("stop", "Stop the daemon once its calls are answered");
  DeclareUpkeep(app, options);
  DeclareTuning(app, options.actions);
  DeclareBundles(app, options.actions);
  DeclareRepros(app, options.actions);

  compile.footer(kCompileNotes);
  app.get_subcommand("run")->footer(kRunNotes);
  app.get_subcommand("bench")->footer(kBenchNotes);
  inspect.footer(kInspectNotes);
  mask.footer(kMaskNotes);
  prefetch.footer(kPrefetchNotes);
  // This comes last, since a command inherits the footer that its parent has when it is declared.
  app.footer(kNotes);
}

// Why the command line names no command.
std::string NoCommand(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  const std::vector<std::string> words = app.remaining();
  if (words.empty()) return "name a command";
  return fmt::format("unknown command {}{}", Quoted(words[0]), DidYouMean(words[0], names));
}

int Usage(std::string_view problem) {
  Complain(InvalidArgument("{}\nRun kcdctl --help for the commands and their flags.", problem));
  return kUsage;
}

absl::Status Dispatch(const std::string& command, const Options& options) {
  if (command == "inspect") return Inspect(options.inspect);
  if (command == "mask") return DrawMask(options.mask);
  if (command == "doctor") return Doctor(options.connection);
  // Once here, and not once for each file.
  std::vector<std::string> targets = options.prefetch.targets;
  targets.insert(targets.end(),
                 {options.compile.target, options.run.target, options.bench.run.target});
  for (const std::string& target : targets) {
    if (!target.empty()) KCD_RETURN_IF_ERROR(At("--target", ParseTarget(target).status()));
  }
  KCD_ASSIGN_OR_RETURN(const auto connection, client::Connection::Create(options.connection));
  if (options.actions.contains(command)) return options.actions.at(command)(connection);
  if (command == "compile") return Compile(connection, options.compile);
  if (command == "prefetch") return Prefetch(*connection, options.prefetch);
  if (command == "bench") return Bench(connection, options.bench);
  if (command == "run") return Run(connection, options.run);
  if (command == "status") return ShowStatus(*connection, options.status_json);
  if (command == "top") return Top(*connection, options.top);
  if (command == "trace") return Trace(*connection, options.trace_file);
  if (command == "cache") return Cache(*connection, options.cache);
  return Stop(*connection);
}

int Main(int argc, char** argv) {
  if (argc == 5 && argv[1] == client::kRelayCommand) {
    client::Options relayed = client::Options::FromEnvironment();
    relayed.address = argv[2];
    relayed.system_socket = argv[3];
    relayed.nvrtc_fallback = argv[4];
    return client::ServeRelay(std::move(relayed)).ok() ? 0 : kFailed;
  }
  CLI::App app("Compiles, runs and inspects GPU kernels through the kcd daemon.", "kcdctl");
  Options options;
  Declare(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ExtrasError& error) {
    return Usage(app.get_subcommands().empty() ? NoCommand(app) : error.what());
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : Usage(error.what());
  }
  if (app.get_subcommands().empty()) return Usage(NoCommand(app));

  absl::Status status = Dispatch(app.get_subcommands()[0]->get_name(), options);
  if (std::fflush(stdout) != 0 || std::ferror(stdout)) {
    status.Update(absl::DataLossError("cannot write to standard output"));
  }
  Complain(status);
  return status.ok() ? 0 : absl::IsUnavailable(status) ? kNoDaemon : kFailed;
}

}  // namespace
}  // namespace kcd::cli

int main(int argc, char** argv) {
  try {
    return kcd::cli::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    kcd::cli::Complain(absl::ResourceExhaustedError("out of memory; use smaller tensors"));
  } catch (const std::system_error& error) {
    kcd::cli::Complain(absl::InternalError(error.what() + kcd::LimitsBehind(error.code().value())));
  } catch (const std::exception& exception) {
    kcd::cli::Complain(absl::InternalError(exception.what()));
  }
  return kcd::cli::kFailed;
}
