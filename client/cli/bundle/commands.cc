#include "client/cli/bundle/commands.h"

#include "client/cli/support/declare.h"

namespace kcd::cli {
namespace {

constexpr const char* kExportNotes = R"(
Without INPUT, this writes the daemon's disk cache and your own and the published tuning
results, which only the daemon's owner may do.

With --target, a request is compiled for each target that can run it. An artifact is
compiled anew for each target of its own kind, GPU or CPU, and stays as it is if there
is none. A tuned configuration is kept only for the target that it was tuned on.)";

constexpr const char* kImportNotes = R"(
Only the daemon's owner may import. The daemon then answers every client from the
bundle, where it would otherwise compile the same code. Imports are evicted as other
entries are, and never go to a remote cache.)";

}  // namespace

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
  out.footer(kExportNotes);

  const auto importing = std::make_shared<ImportOptions>();
  CLI::App& in = *bundle.add_subcommand("import", "Add a bundle to the daemon's cache");
  in.add_option("FILE", importing->file, "The bundle to read")->required();
  in.add_flag("--trust-host-code", importing->trust_host_code, "Accept native code for a CPU");
  in.add_flag("--publish", importing->publish, "Its tuning results are for every user");
  in.footer(kImportNotes);

  actions["bundle"] = [=, &out](const std::shared_ptr<client::Connection>& connection) {
    return out.parsed() ? ExportBundle(*connection, *exporting)
                        : ImportBundle(*connection, *importing);
  };
}

}  // namespace kcd::cli
