#include "client/cli/support/declare.h"

#include "base/text.h"

namespace kcd::cli {

void AddAssignments(CLI::App& command, const std::string& flag, std::vector<std::string>& into,
                    const std::string& what, const std::string& help) {
  command.add_option(flag, into, help)
      ->type_name("NAME=" + what)
      ->allow_extra_args(false)
      ->check([what](const std::string& text) {
        const size_t equals = text.find('=');
        if (equals != std::string::npos && equals > 0 && equals + 1 < text.size())
          return std::string();
        return fmt::format("write NAME={}, not {}", what, Quoted(text));
      });
}

CLI::App& AddTrial(CLI::App& app, const std::string& name, const std::string& help,
                   RunOptions& into) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("FILE", into.file, "A request or an artifact")->required();
  command.add_option("--target", into.target, kTargetHelp);
  AddAssignments(command, "--in", into.inputs, "FILE.npy", "An input. Default: random");
  AddAssignments(command, "--scalar", into.scalars, "VALUE", "A scalar's value");
  return command;
}

}  // namespace kcd::cli
