#include "daemon/settings/settings.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "base/version.h"
#include "daemon/settings/credentials.h"
#include "daemon/settings/listen_address.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostWorkers = 1024;

constexpr const char* kNotes = R"(
Each option has a variable: KCD_CACHE_DIR for --cache-dir, KCD_CXX for --cxx, and so on.
In a variable, commas part repeated values. Sizes are in powers of 1024, as 512M or
1.5GiB, and durations are as 500ms or 1h30m.

NVRTC is searched for in kcd's own Python environment, CUDA_HOME, CUDA_PATH,
LD_LIBRARY_PATH, VIRTUAL_ENV, CONDA_PREFIX, the build's nvrtc/, /usr/local/cuda and
/usr. Its builtins library must lie beside it. A toolkit in /usr needs --cuda-headers.
The cache is under XDG_CACHE_HOME if that is set.

--listen takes a free port for port 0, and a socket's path of up to 107 bytes. A key for
TLS must have no passphrase, and --metrics never has TLS.

A remote cache needs a signing key, or one of the two flags that do without. A key is
one line of at least 32 characters. In the URL, write rediss:// for TLS and %25 for a %.
A database's number needs +select in Redis's ACL.

The exit status is:

  0   after a signal, kcdctl stop or --idle-exit, or if another daemon took the socket
  1   if it cannot run, as when the address is in use or NVRTC does not load
  2   if a setting is wrong
  75  if NVRTC was replaced or removed. Start it again, as systemd and clients do.)";

using Apply = std::function<absl::Status(const std::string&)>;

struct Option {
  std::string name;
  // Empty for a switch.
  std::string type;
  std::string fallback;
  std::string help;
  Apply apply;
  bool repeatable = false;
};

// A value as it was written, and where.
struct Given {
  std::string place;
  std::string text;
};
using GivenByName = std::map<std::string, std::vector<Given>>;

std::string Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value ? value : "";
}

std::string VariableFor(const std::string& option) {
  return "KCD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(option, {{"-", "_"}}));
}

// Of no-break spaces too, which come with what is copied from a web page.
std::string Trimmed(absl::string_view text) {
  do {
    text = absl::StripAsciiWhitespace(text);
  } while (absl::ConsumePrefix(&text, "\u00a0") || absl::ConsumeSuffix(&text, "\u00a0"));
  return std::string(text);
}

// No shell has expanded a tilde that is in a file or follows "=".
absl::StatusOr<fs::path> ParsePath(const std::string& text) {
  if (text.empty()) return InvalidArgument("the path is empty");
  if (text != "~" && !text.starts_with("~/")) return fs::path(text);
  const std::string home = Variable("HOME");
  if (home.empty()) return InvalidArgument("HOME is not set, so write {} in full", Quoted(text));
  return fs::path(home + text.substr(1));
}

absl::StatusOr<bool> ParseSwitch(const std::string& text) {
  const std::string lower = absl::AsciiStrToLower(text);
  bool on = lower == "on";
  if (on || lower == "off" || absl::SimpleAtob(text, &on)) return on;
  return InvalidArgument("{} is neither true nor false", Quoted(text));
}

absl::StatusOr<std::string> CheckedAddress(const std::string& text) {
  KCD_RETURN_IF_ERROR(ParseListenAddress(text).status());
  return text;
}

absl::StatusOr<std::string> CheckedPort(const std::string& text) {
  const absl::StatusOr<ListenAddress> address = ParseListenAddress(text);
  if (address.ok() && address->path.empty()) return text;
  return InvalidArgument("{} is not HOST:PORT; write one such as 127.0.0.1:9464", Quoted(text));
}

absl::StatusOr<fs::path> ExistingFolder(const std::string& text) {
  KCD_ASSIGN_OR_RETURN(const fs::path path, ParsePath(text));
  std::error_code error;
  fs::path real = fs::canonical(path, error);
  if (!error && fs::is_directory(real, error)) return real;
  return InvalidArgument("there is no folder {}", Quoted(text));
}

auto CountFrom(size_t least, size_t most) {
  return [=](const std::string& text) { return ParseCount(text, least, most); };
}

template <class Parse>
auto AboveZero(Parse parse) {
  return [=](const std::string& text) -> decltype(parse(text)) {
    KCD_ASSIGN_OR_RETURN(const auto value, parse(text));
    if (value == decltype(value){}) return InvalidArgument("it must be more than 0");
    return value;
  };
}

absl::StatusOr<std::chrono::nanoseconds> ParseLease(const std::string& text) {
  KCD_ASSIGN_OR_RETURN(const std::chrono::nanoseconds lease, ParseDuration(text));
  if (lease >= std::chrono::milliseconds(100)) return lease;
  return InvalidArgument("it must be at least 100ms, to leave time for renewing it");
}

// A bare name is left to be searched for.
absl::StatusOr<fs::path> ParseProgram(const std::string& text) {
  return text.empty() || text.find('/') != text.npos ? ParsePath(text) : fs::path(text);
}

template <class T, class Parse>
Apply Set(T& field, Parse parse) {
  return [&field, parse](const std::string& text) -> absl::Status {
    KCD_ASSIGN_OR_RETURN(field, parse(text));
    return absl::OkStatus();
  };
}

template <class T, class Parse>
Apply Append(std::vector<T>& field, Parse parse) {
  return [&field, parse](const std::string& text) -> absl::Status {
    KCD_ASSIGN_OR_RETURN(T value, parse(text));
    if (std::ranges::count(field, value) == 0) field.push_back(std::move(value));
    return absl::OkStatus();
  };
}

std::string DefaultCacheDir() {
  if (fs::path own = Variable("CACHE_DIRECTORY"); own.is_absolute()) return own;  // From systemd.
  if (fs::path caches = Variable("XDG_CACHE_HOME"); caches.is_absolute()) return caches / "kcd";
  if (fs::path home = Variable("HOME"); home.is_absolute()) return home / ".cache/kcd";
  return "";
}

std::vector<Option> OptionsFor(Settings& s, CredentialFiles& files) {
  constexpr size_t kMostJobs = 1'000'000'000;
  return {
      {"listen", "ADDRESS", "", "unix:PATH or HOST:PORT. Default: the socket that clients look for",
       Append(s.listen, CheckedAddress), true},
      {"shared", "", "",
       "Let the umask decide who can open a unix socket, and stop only for a signal",
       Set(s.shared, ParseSwitch)},
      {"on-demand", "", "", "As a client starts it: drop that client's limits and working folder",
       Set(s.on_demand, ParseSwitch)},
      {"allow-unconfined-source", "", "",
       "Compile other users' CUDA source even without Landlock, so that they can read your files",
       Set(s.allow_unconfined_source, ParseSwitch)},
      {"tls-cert", "FILE", "", "Serve TCP with mutual TLS, as this certificate",
       Set(files.tls_cert, ParsePath)},
      {"tls-key", "FILE", "", "Its private key. Default: in the same file",
       Set(files.tls_key, ParsePath)},
      {"tls-client-ca", "FILE", "", "The authorities whose certificates let a client in",
       Set(files.tls_client_ca, ParsePath)},
      {"allow-insecure-tcp", "", "",
       "Listen beyond loopback without TLS, so that anyone on the network can call and overhear",
       Set(s.allow_insecure_tcp, ParseSwitch)},
      {"metrics", "HOST:PORT", "", "Serve Prometheus metrics there", Set(s.metrics, CheckedPort)},
      {"idle-exit", "DURATION", "", "Exit after this long without a request",
       Set(s.idle_exit, ParseDuration)},
      {"nvrtc", "PATH", "", "libnvrtc.so or its folder. Default: search for it",
       Set(s.nvrtc, ParsePath)},
      {"cxx", "PROGRAM", "", "The C++ compiler for the host target. Default: the system's",
       Set(s.cxx, ParseProgram)},
      {"cuda-headers", "DIR", "", "Headers for users' source. Default: those beside NVRTC",
       Append(s.cuda_headers, ExistingFolder), true},
      {"cache-dir", "DIR", DefaultCacheDir(), "Where compiled modules are kept",
       Set(s.cache_dir, ParsePath)},
      {"ready-dir", "DIR", "", "Modules that were compiled beforehand. Default: kcd's own",
       Set(s.ready_dir, ParsePath)},
      {"cache-size", "SIZE", "10G", "The most that the cache's folder takes on disk",
       Set(s.cache_size, ParseSize)},
      {"memory-cache-size", "SIZE", "256M", "The most to keep in memory",
       Set(s.memory_cache_size, ParseSize)},
      {"remote-cache", "URL", "", "Share modules through redis://[USER:PASSWORD@]HOST[:PORT][/DB]",
       Set(s.remote.address, ParseRedisUrl)},
      {"remote-password-file", "FILE", "", "Holds the password, in place of the URL",
       Set(files.remote_password, ParsePath)},
      {"remote-ca", "FILE", "", "For rediss://, the server's authorities. Default: the system's",
       Set(files.remote_ca, ParsePath)},
      {"remote-cert", "FILE", "", "For rediss://, a client certificate and its key",
       Set(files.remote_cert, ParsePath)},
      {"remote-signing-key-file", "FILE", "",
       "Sign entries with the first, and take only signed ones",
       Append(files.remote_signing_keys, ParsePath), true},
      {"remote-trust-writers", "", "",
       "Do without signing, so that whoever can write there chooses this host's GPU code",
       Set(s.remote_trust_writers, ParseSwitch)},
      {"remote-trust-host-code", "", "", "Likewise, and for the host target's native code too",
       Set(s.remote_trust_host_code, ParseSwitch)},
      {"remote-read-only", "", "", "Write nothing to the remote cache",
       Set(s.remote.read_only, ParseSwitch)},
      {"remote-prefix", "TEXT", "kcd:", "Starts the name of each key",
       Set(s.remote.prefix,
           [](const std::string& text) { return absl::StatusOr<std::string>(text); })},
      {"remote-timeout", "DURATION", "100ms", "The most to wait for one answer",
       Set(s.remote.timeout, AboveZero(ParseDuration))},
      {"remote-lease", "DURATION", "5s", "How long others wait for a host that died in a compile",
       Set(s.remote.lease, ParseLease)},
      {"remote-ttl", "DURATION", "720h", "How long a module is kept there. 0 is for ever",
       Set(s.remote.ttl, ParseDuration)},
      {"prefetch", "PATH", "", "A request file, or a folder of them, to compile at the start",
       Append(s.prefetch, ParsePath), true},
      {"target", "TARGET", "", "For prefetched requests that name none. Default: this host's GPUs",
       Append(s.targets, ParseTarget), true},
      {"workers", "N", "", "Compiles that run at once. Default: the usable CPUs",
       Set(s.workers, CountFrom(1, kMostWorkers))},
      {"min-workers", "N", "2", "Workers that stay when there is nothing to do",
       Set(s.min_workers, CountFrom(1, kMostWorkers))},
      {"worker-idle", "DURATION", "5m", "How long the other workers wait for a job",
       Set(s.worker_idle, AboveZero(ParseDuration))},
      {"worker-compiles", "N", "500", "Compiles after which a worker is replaced",
       Set(s.worker_compiles, CountFrom(1, kMostJobs))},
      {"worker-memory", "SIZE", "4G", "The most private resident memory for one compile",
       Set(s.worker_memory, AboveZero(ParseSize))},
      {"compile-timeout", "DURATION", "120s",
       "The most time that one compile may run, not counting waits or a suspension",
       Set(s.compile_timeout, AboveZero(ParseDuration))},
      {"max-queue", "N", "10000", "Compiles that may wait for a worker",
       Set(s.max_queue, CountFrom(1, kMostJobs))},
  };
}

// What follows "=", without its quotes or a comment.
absl::StatusOr<std::string> ConfigValue(const std::string& rest) {
  const std::string value = Trimmed(rest);
  if (!value.starts_with('"') && !value.starts_with('\'')) {
    return Trimmed(rest.substr(0, std::min(rest.find(" #"), rest.find("\t#"))));
  }
  const size_t close = value.find(value[0], 1);
  if (close == value.npos) return InvalidArgument("the quote is not closed");
  if (const std::string after = Trimmed(value.substr(close + 1));
      !after.empty() && after[0] != '#') {
    return InvalidArgument("{} follows the value; write one value to a line",
                           value.find("://") == value.npos ? Quoted(after) : "more");
  }
  return value.substr(1, close - 1);
}

// CLI11 2.1's reader is not used because it knows no line numbers, cuts a value at a # even within
// quotes, and lets the file win over a variable.
absl::StatusOr<GivenByName> ReadConfig(const std::string& file,
                                       const std::vector<Option>& options) {
  KCD_ASSIGN_OR_RETURN(const fs::path path, ParsePath(file));
  KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, size_t{1} << 20));
  const absl::StatusOr<std::string> text = DecodeText(bytes);
  KCD_RETURN_IF_ERROR(At(file, text.status()));
  std::vector<std::string> names(options.size());
  std::ranges::transform(options, names.begin(), &Option::name);

  GivenByName given;
  std::istringstream lines(*text);
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    line = Trimmed(line);
    if (line.empty() || line[0] == '#') continue;
    const std::string place = fmt::format("{}:{}", file, number);
    const size_t equals = line.find('=');
    if (equals == line.npos || line.find("://") < equals) {
      return InvalidArgument("{}: expected `name = value`, not {}", place, Quoted(HideLogIn(line)));
    }
    const std::string name =
        absl::StrReplaceAll(absl::AsciiStrToLower(Trimmed(line.substr(0, equals))), {{"_", "-"}});
    const auto option = std::ranges::find(options, name, &Option::name);
    if (option == options.end()) {
      return InvalidArgument("{}: unknown setting {}{}", place, Quoted(name),
                             DidYouMean(name, names));
    }
    if (given.contains(name) && !option->repeatable) {
      return InvalidArgument("{}: {} is set twice; remove one", place, name);
    }
    const absl::StatusOr<std::string> value = ConfigValue(line.substr(equals + 1));
    KCD_RETURN_IF_ERROR(At(place, value.status()));
    given[name].push_back({fmt::format("{}: {}", place, name), *value});
  }
  return given;
}

std::vector<Given> ValuesFor(const Option& option, const CLI::App& app, const GivenByName& config) {
  std::vector<Given> values;
  const std::string flag = "--" + option.name;
  for (const std::string& text : app.get_option(flag)->results()) values.push_back({flag, text});
  if (!values.empty()) return values;

  const std::string variable = VariableFor(option.name);
  if (const std::string text = Variable(variable); !text.empty()) {
    if (!option.repeatable) return {{variable, text}};
    for (const auto part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
      values.push_back({variable, Trimmed(part)});
    }
    return values;
  }
  if (config.contains(option.name)) return config.at(option.name);
  if (!option.fallback.empty()) values.push_back({flag, option.fallback});
  return values;
}

}  // namespace

absl::StatusOr<std::variant<Settings, TextToShow>> ParseSettings(int argc,
                                                                 const char* const* argv) {
  Settings settings;
  CredentialFiles files;
  const std::vector<Option> options = OptionsFor(settings, files);

  CLI::App app("Compiles GPU kernels for the programs on this host.", "kcd");
  app.footer(kNotes);
  app.set_version_flag("--version", fmt::format("kcd {}", kVersion));
  std::string config_file = Variable(VariableFor("config"));
  app.add_option("--config", config_file, "A file of `name = value` lines")->type_name("FILE");
  for (const Option& option : options) {
    const std::string help = option.help + (option.repeatable ? " (repeatable)" : "");
    if (option.type.empty()) {
      app.add_flag("--" + option.name, help);
    } else {
      app.add_option("--" + option.name, CLI::callback_t(), help)
          ->type_name(option.type)
          ->default_str(option.fallback)
          ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
    }
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return TextToShow{app.help()};
  } catch (const CLI::CallForVersion& version) {
    return TextToShow{fmt::format("{}\n", version.what())};
  } catch (const CLI::ParseError& error) {
    return InvalidArgument("{}; see kcd --help", Printable(HideLogIn(error.what())));
  }

  GivenByName config;
  if (!config_file.empty()) {
    KCD_ASSIGN_OR_RETURN(config, ReadConfig(config_file, options));
  }
  for (const Option& option : options) {
    for (const Given& given : ValuesFor(option, app, config)) {
      KCD_RETURN_IF_ERROR(At(given.place, option.apply(given.text)));
      if (!option.name.starts_with("remote-") && !option.name.starts_with("tls-")) {
        settings.shown.emplace_back(option.name, given.text);
      }
    }
  }
  KCD_RETURN_IF_ERROR(LoadCredentials(files, settings));
  return settings;
}

void DefaultWorkersTo(size_t cpus, Settings& settings) {
  if (settings.workers > 0) return;
  settings.workers = std::min(cpus, kMostWorkers);
  settings.shown.emplace_back("workers", std::to_string(settings.workers));
}

}  // namespace kcd
