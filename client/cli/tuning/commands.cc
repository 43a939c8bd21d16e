#include "client/cli/support/declare.h"
#include "client/cli/tuning/tune.h"

namespace kcd::cli {
namespace {

constexpr const char* kTuneNotes = R"(
A record serves kcd.compile of the same request, but not flex_attention, which writes
its own. Only the daemon's owner may publish, and --forget with --publish removes
published records. For attention with `sequences`, pass real tables with --in.

--json prints a line for each record, with `key`, `device`, `description`,
`configuration`, `seconds`, `default_seconds` and `published`. With FILE it adds `file`
and `candidates`, each of which has its `configuration`, and `seconds` or else why it
was `dropped`.)";

}  // namespace

void DeclareTuning(CLI::App& app, Actions& actions) {
  const auto flags = std::make_shared<TuneFlags>();
  CLI::App& tune =
      AddTrial(app, "tune", "Find a request's fastest configuration, and keep it", flags->run);
  CLI::Option* file = tune.get_option("FILE")->required(false);
  tune.add_flag("--again", flags->again, "Time it even if it was tuned before")->needs(file);
  CLI::Option* list = tune.add_flag("--list", flags->list, "Show the records")->excludes(file);
  tune.add_option("--forget", flags->forget, "Remove a record, by the start of its key, or all")
      ->type_name("KEY")
      ->excludes(file)
      ->excludes(list);
  tune.add_flag("--publish", flags->publish,
                "For every user: FILE's record, or without one all of yours")
      ->excludes(list);
  tune.add_flag("--json", flags->json, "Print JSON");
  tune.footer(kTuneNotes);
  tune.callback([flags] {
    if (!flags->run.file.empty() || flags->list || flags->publish || !flags->forget.empty()) return;
    throw CLI::RequiredError("FILE, --list, --forget or --publish");
  });
  actions["tune"] = [flags](const auto& connection) { return Tune(connection, *flags); };
}

}  // namespace kcd::cli
