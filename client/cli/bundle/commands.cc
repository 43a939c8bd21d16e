#include "client/cli/bundle/commands.h"

#include "client/cli/support/declare.h"

namespace kcd::cli {

std::string Contents(size_t artifacts, size_t tuning_records) {
  return fmt::format("{} artifact{} and {} tuning record{}", artifacts, artifacts == 1 ? "" : "s",
                     tuning_records, tuning_records == 1 ? "" : "s");
}

void DeclareBundles(CLI::App& app, Actions& actions) {
  CLI::App& bundle = *app.add_subcommand("bundle", "Carry kernels and tuning results in one file");
  bundle.require_subcommand(1);

  const auto exporting = std::make_shared<ExportOptions>();
  CLI::App& out =
      *bundle.add_subcommand("export", "Write the daemon's cache, or files, as a bundle");
  out.add_option("FILE", exporting->file, "The bundle to write")->required();
  out.add_option("INPUT", exporting->inputs, "Requests, artifacts or bundles. Default: the cache");
  out.add_option("--target", exporting->targets, "Compile for this instead; repeatable")
      ->allow_extra_args(false);
  out.add_flag("--partial", exporting->partial, "Write it even if some kernels are left out");

  const auto importing = std::make_shared<ImportOptions>();
  CLI::App& in = *bundle.add_subcommand("import", "Add a bundle to the daemon's cache");
  in.add_option("FILE", importing->file, "The bundle to read")->required();
  in.add_flag("--trust-host-code", importing->trust_host_code, "Accept native code for a CPU");
  in.add_flag("--publish", importing->publish, "Its tuning results are for every user");

  actions["bundle"] = [=, &out](const std::shared_ptr<client::Connection>& connection) {
    return out.parsed() ? ExportBundle(*connection, *exporting)
                        : ImportBundle(*connection, *importing);
  };
}

}  // namespace kcd::cli
