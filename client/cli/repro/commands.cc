#include "client/cli/repro/commands.h"

#include "client/cli/support/declare.h"
#include "client/cpp/repro/helper.h"

namespace kcd::cli {
namespace {

constexpr const char* kReplayNotes = R"(
The exit status is 1 if the repro fails, and 0 if it does not. A launch runs in a
process of its own for at most 30 s, and is checked against a float64 reference. A
request file is launched on random inputs, which cannot be block lists. To edit a repro,
make its second line "# checksum: edited".

A replay applies the repro's --compile-timeout and --worker-memory if they are lower
than here. It sets CUDA_FORCE_PTX_JIT, CUDA_DISABLE_PTX_JIT, CUDA_FORCE_JIT,
CUDA_DISABLE_JIT, CUDA_LAUNCH_BLOCKING, CUDA_MODULE_LOADING and OMP_NUM_THREADS as they
were. Other settings, such as CUDA_VISIBLE_DEVICES and GLIBC_TUNABLES, are only
recorded.

Every client reads these variables, and replay and minify heed the last two:

  KCD_REPRO_LEVEL             0 to 4. Default: 1, which records failed compiles
  KCD_REPRO_DIR               Default: kcd/repros under XDG_STATE_HOME or ~/.local/state
  KCD_REPRO_DIR_SIZE          Past this, or 1,000 repros, the oldest go. Default: 1G
  KCD_REPRO_SHRINK_TIME       How long to shrink, or 0 for not at all. Default: 1m
  KCD_REPRO_IGNORE_NON_FLOAT  With 1, integer and bool outputs are not checked
  KCD_REPRO_CHECK_ALL         With 1, a large launch is checked whole, and not sampled)";

constexpr const char* kMinifyNotes = R"(
FILE always holds the best so far, so Ctrl-C loses nothing. A request file holds no
inputs, and a source that needs more than its code goes to FILE.repro. If a failure
needs certain values, the operations that make them become an input, `baked`.

A candidate is kept if it has the same first compiler error, wrong output, limit or
message. --test replaces that check. sh runs COMMAND, several at once, with the
candidate's file as its last argument or as $1. It sees only candidates that compile, or
that fail to as the repro does.)";

}  // namespace

void DeclareRepros(CLI::App& app, Actions& actions) {
  const auto options = std::make_shared<ReproOptions>();
  const auto add = [&](const char* name, const char* help, auto run) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command.add_option("REPRO", options->file, "A repro, or a request file")->required();
    command.add_option("--target", options->target, kTargetHelp);
    actions[name] = [options, run](const auto& connection) { return run(connection, *options); };
    return command;
  };
  add("replay", "Repeat a failure", Replay)
      .footer(kReplayNotes)
      ->add_flag("--trust-host-code", options->trust_host_code,
                 "Run the repro's own native code for a CPU");
  CLI::App& minify = add("minify", "Shrink a failure", Minify);
  minify.footer(kMinifyNotes);
  minify
      .add_option("-o,--output", options->output,
                  "A repro, or by its name .json, .textproto or .cu")
      ->type_name("FILE")
      ->required();
  minify
      .add_option("--test", options->test, "Gets a candidate's file, and exits with 0 to keep it")
      ->type_name("COMMAND");
  minify.add_option("--time-limit", options->time_limit, "Such as 5m. Default: none")
      ->type_name("DURATION");
  minify
      .add_option("-j,--jobs", options->jobs, "Candidates at once. Default: the daemon's workers")
      ->check(CLI::Range(1, 1024));

  app.add_subcommand(client::repro::kHelperCommand)->group("");
  actions[client::repro::kHelperCommand] = [](const auto&) { return ServeHelper(); };
}

}  // namespace kcd::cli
