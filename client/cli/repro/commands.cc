#include "client/cli/repro/commands.h"

#include "client/cli/support/declare.h"
#include "client/cpp/repro/helper.h"

namespace kcd::cli {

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
      .add_flag("--trust-host-code", options->trust_host_code,
                "Run the repro's own native code for a CPU");
  CLI::App& minify = add("minify", "Shrink a failure", Minify);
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
