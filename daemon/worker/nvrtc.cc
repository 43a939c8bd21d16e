#include "daemon/worker/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>

#include "base/text.h"
#include "daemon/worker/min_max_guard.h"
#include "daemon/worker/protocol.h"
#include "daemon/worker/ptxas_log.h"

namespace kcd::worker {
namespace {

constexpr std::pair kOldestVersion = {12, 4};

// Values of nvrtcResult.
constexpr int kSuccess = 0;
constexpr int kInvalidOption = 5;

// Passed wherever they exist.
constexpr std::array kHousekeeping = {
    // Or else NVRTC loads the driver, and keeps a cache that leaves out the log.
    "--no-cache",
    // Or else symbols of internal linkage differ between processes.
    "--frandom-seed=1",
};

constexpr std::string_view kWarmUpSource =
    R"(extern "C" __global__ void warm_up(float* x) { x[threadIdx.x] *= 2; })";

// Of those that start a file of PTX.
constexpr std::string_view kLastDirective = ".address_size 64";

// NVRTC takes PTX only inside a function. So this closes the function that it is in, and opens one
// for the closing brace.
constexpr std::string_view kWrapperName = "kcd_wrapper";
constexpr std::string_view kWrapper = R"(extern "C" __global__ void {0}() {{
  asm volatile(R"ptx(ret; }}
{1}
.func {0}_end() {{)ptx");
}})";

absl::StatusOr<void*> Open(const std::filesystem::path& path, Hello& hello) {
  LoadedFile& file = *hello.add_files();
  file.set_path(path.string());
  file.set_stamp(FileStamp(path));
  if (void* handle = dlopen(path.c_str(), RTLD_LAZY)) return handle;
  return FailedPrecondition("cannot load NVRTC: {}", dlerror());
}

}  // namespace

// Declared here so that kcd builds without a toolkit's headers.
struct Nvrtc::Api {
  using Program = struct OpaqueProgram*;
  using Strings = const char* const*;

  int (*version)(int*, int*);
  const char* (*error_string)(int);
  int (*architecture_count)(int*);
  int (*architectures)(int*);
  int (*create)(Program*, const char*, const char*, int, Strings, Strings);
  int (*destroy)(Program*);
  int (*compile)(Program, int, Strings);
  int (*log_size)(Program, size_t*);
  int (*log)(Program, char*);
  int (*cubin_size)(Program, size_t*);
  int (*cubin)(Program, char*);
  int (*ptx_size)(Program, size_t*);
  int (*ptx)(Program, char*);
  int (*add_name)(Program, const char*);
  int (*lowered_name)(Program, const char*, const char**);
};

struct Nvrtc::Output {
  int result = kSuccess;
  std::string log;
  std::string image;
  // For each name expression.
  std::vector<std::string> symbols;
  // What the cubin was made of, for generated code and the warm-up.
  std::string ptx;
  // See NvrtcView::clock_user.
  std::optional<std::string> clock_user;
};

absl::StatusOr<Nvrtc> Nvrtc::Load(const std::filesystem::path& library) {
  Nvrtc nvrtc;
  Hello& hello = nvrtc.hello_;
  KCD_ASSIGN_OR_RETURN(void* const handle, Open(library, hello));

  Api api{};
  const char* missing = nullptr;
  const auto bind = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (!function && !missing) missing = name;
  };
  bind(api.version, "nvrtcVersion");
  bind(api.error_string, "nvrtcGetErrorString");
  bind(api.architecture_count, "nvrtcGetNumSupportedArchs");
  bind(api.architectures, "nvrtcGetSupportedArchs");
  bind(api.create, "nvrtcCreateProgram");
  bind(api.destroy, "nvrtcDestroyProgram");
  bind(api.compile, "nvrtcCompileProgram");
  bind(api.log_size, "nvrtcGetProgramLogSize");
  bind(api.log, "nvrtcGetProgramLog");
  bind(api.cubin_size, "nvrtcGetCUBINSize");
  bind(api.cubin, "nvrtcGetCUBIN");
  bind(api.ptx_size, "nvrtcGetPTXSize");
  bind(api.ptx, "nvrtcGetPTX");
  bind(api.add_name, "nvrtcAddNameExpression");
  bind(api.lowered_name, "nvrtcGetLoweredName");
  if (missing) {
    return FailedPrecondition("{} lacks {}, so it is not NVRTC {}.{} or later; set --nvrtc",
                              library.string(), missing, kOldestVersion.first,
                              kOldestVersion.second);
  }

  std::pair version = {0, 0};
  api.version(&version.first, &version.second);
  if (version < kOldestVersion) {
    return FailedPrecondition("{} is NVRTC {}.{}, but kcd needs {}.{} or later; set --nvrtc",
                              library.string(), version.first, version.second, kOldestVersion.first,
                              kOldestVersion.second);
  }

  KCD_RETURN_IF_ERROR(NvrtcView::Install(handle));

  // NVRTC asks for its builtins by bare name, which finds this copy once it is loaded.
  const std::string builtins =
      fmt::format("libnvrtc-builtins{}.so.{}.{}",
                  library.filename().native().starts_with("libnvrtc.alt.") ? ".alt" : "",
                  version.first, version.second);
  KCD_RETURN_IF_ERROR(Open(library.parent_path() / builtins, hello).status());

  int count = 0;
  api.architecture_count(&count);
  if (count <= 0) return FailedPrecondition("{} supports no GPU", library.string());
  hello.mutable_architectures()->Resize(count, 0);
  api.architectures(hello.mutable_architectures()->mutable_data());
  hello.set_recipe(kRecipe);
  hello.set_major_version(version.first);
  hello.set_minor_version(version.second);
  nvrtc.api_ = std::make_shared<const Api>(api);
  nvrtc.jit_link_ = JitLink::Load(library, hello);
  return nvrtc;
}

absl::Status Nvrtc::WarmUp() {
  Order order;
  order.set_target(fmt::format("sm_{}", std::ranges::max(hello_.architectures())));
  order.mutable_inputs()->mutable_source()->set_name("warm_up.cu");
  order.mutable_inputs()->mutable_source()->set_text(std::string(kWarmUpSource));

  // A recent NVRTC has them all, and needs only this one run.
  housekeeping_.assign(kHousekeeping.begin(), kHousekeeping.end());
  Output output = Run(order, housekeeping_);
  if (output.result == kInvalidOption) {
    std::erase_if(housekeeping_, [&](const std::string& option) {
      return Run(order, {option}).result == kInvalidOption;
    });
    output = Run(order, housekeeping_);
  }
  if (output.result != kSuccess) {
    return FailedPrecondition("{} cannot compile a trivial kernel; install it again: {}",
                              hello_.files(0).path(), Printable(output.log));
  }
  if (const size_t at = output.ptx.find(".version "); at != std::string::npos) {
    ptx_version_ = output.ptx.substr(at, output.ptx.find('\n', at) - at);
  }
  if (jit_link_) jit_link_->Assemble(output.ptx, order.target());
  return absl::OkStatus();
}

Nvrtc::Output Nvrtc::Assemble(const Order& order) const {
  const std::string& ptx = order.inputs().assembly().ptx();
  const auto adapted = jit_link_ ? JitLink::Adapt(ptx) : std::nullopt;
  if (!adapted) return AssembleInWrapper(order, ptx);
  auto [image, log] = jit_link_->Assemble(
      fmt::format("{}\n.target {}\n{}\n{}", ptx_version_, order.target(), kLastDirective, *adapted),
      order.target());
  return {.log = std::move(log), .image = std::move(image)};
}

Nvrtc::Output Nvrtc::AssembleInWrapper(const Order& order, std::string_view ptx) const {
  Order wrapped;
  wrapped.set_target(order.target());
  v1::ModuleInputs& inputs = *wrapped.mutable_inputs();
  inputs.mutable_source()->set_name(order.inputs().source().name());
  inputs.mutable_source()->set_text(fmt::format(kWrapper, kWrapperName, ptx));
  inputs.add_options("--minimal");
  return Run(wrapped, housekeeping_);
}

Nvrtc::Output Nvrtc::Generate(const Order& order) const {
  const bool assembles = order.inputs().has_assembly();
  Output first = assembles ? Assemble(order) : Run(order, housekeeping_);
  if (!HasMergedMinMax(first.image, order.target())) return first;
  const std::string ptx =
      assembles ? order.inputs().assembly().ptx()
                : first.ptx.substr(first.ptx.find(kLastDirective) + kLastDirective.size());
  for (const Fenced fenced : {Fenced::kMinMax, Fenced::kSelectionsToo}) {
    Output again = AssembleInWrapper(order, WithFences(ptx, fenced));
    if (!HasMergedMinMax(again.image, order.target())) return again;
  }
  return {.log =
              "error: NVIDIA's assembler merges this code's integer minima and maxima in a way "
              "that can give wrong numbers; compute them in int64\n"};
}

Report Nvrtc::Compile(const Order& order) const {
  const bool generated = order.inputs().generated();
  Output output = generated ? Generate(order) : Run(order, housekeeping_);
  Report report;
  // Only the compiler can tell whether a mention of the clock has any effect.
  if (output.clock_user) {
    const Output now = Run(order, housekeeping_, NvrtcView::Time::kReal);
    if (now.image != output.image || now.symbols != output.symbols) {
      report.set_rejected(fmt::format(
          "{}: error: the code depends on __DATE__ or __TIME__, which would differ between a "
          "compile and a cache hit; pass a macro of your own in `options`\n",
          *output.clock_user));
      return report;
    }
  }
  if (output.result != kSuccess || output.image.empty()) {
    report.set_rejected(StableLog(output.log));
    return report;
  }
  v1::Module module;
  module.set_image(std::move(output.image));
  for (const std::string& symbol : output.symbols) {
    const std::string& expression = order.inputs().name_expressions(module.lowered_names_size());
    v1::LoweredName& name = *module.add_lowered_names();
    name.set_expression(expression);
    name.set_symbol(symbol);
  }
  module.set_log(StableLog(output.log));
  for (v1::KernelResources& kernel : ParseResources(output.log)) {
    if (!generated || kernel.symbol() != kWrapperName) *module.add_kernels() = std::move(kernel);
  }
  report.set_compiled(module.SerializeAsString());
  return report;
}

Nvrtc::Output Nvrtc::Run(const Order& order, const std::vector<std::string>& extra_options,
                         NvrtcView::Time time) const {
  const v1::ModuleInputs& inputs = order.inputs();
  // NVRTC's calls change the view, so it cannot be const.
  NvrtcView view(inputs, header_folders_, time);
  const std::string code =
      inputs.tree().latin1_code() ? ToLatin1(inputs.source().text()) : inputs.source().text();
  std::vector<const char*> header_names, header_texts;
  for (const v1::SourceFile& header : inputs.headers()) {
    header_names.push_back(header.name().c_str());
    header_texts.push_back(header.text().c_str());
  }
  std::vector<std::string> own_options = {
      fmt::format("--gpu-architecture={}{}", inputs.ptx() ? "compute" : "sm",
                  order.target().substr(2)),
      "--ptxas-options=-v"};
  for (const std::string& folder : view.IncludeFolders()) {
    own_options.push_back("--include-path=" + folder);
  }
  std::vector<const char*> options;
  options.reserve(own_options.size() + extra_options.size() + inputs.options_size());
  for (const std::string& option : own_options) options.push_back(option.c_str());
  for (const std::string& option : extra_options) options.push_back(option.c_str());
  for (const std::string& option : inputs.options()) options.push_back(option.c_str());

  Output output;
  Api::Program program = nullptr;
  output.result = api_->create(&program, code.c_str(), inputs.source().name().c_str(),
                               inputs.headers_size(), header_texts.data(), header_names.data());
  if (output.result == kSuccess) {
    const auto fetch = [&](auto get_size, auto get) {
      size_t size = 0;
      if (get_size(program, &size) != kSuccess) return std::string();
      std::string bytes(size, '\0');
      return get(program, bytes.data()) == kSuccess ? bytes : std::string();
    };
    for (const std::string& name : inputs.name_expressions()) api_->add_name(program, name.c_str());
    output.result = api_->compile(program, static_cast<int>(options.size()), options.data());
    output.log = fetch(api_->log_size, api_->log);
    std::erase(output.log, '\0');
    if (output.result == kSuccess) {
      output.image =
          inputs.ptx() ? fetch(api_->ptx_size, api_->ptx) : fetch(api_->cubin_size, api_->cubin);
      if (inputs.ptx()) std::erase(output.image, '\0');
      if (ptx_version_.empty() || inputs.generated()) output.ptx = fetch(api_->ptx_size, api_->ptx);
      std::erase(output.ptx, '\0');
    }
    for (const std::string& name : inputs.name_expressions()) {
      const char* symbol = nullptr;
      if (output.result == kSuccess)
        output.result = api_->lowered_name(program, name.c_str(), &symbol);
      if (symbol) output.symbols.emplace_back(symbol);
    }
    api_->destroy(&program);
  }
  output.clock_user = view.clock_user();
  if (output.result != kSuccess && output.log.empty()) {
    output.log = api_->error_string(output.result);
  }
  return output;
}

}  // namespace kcd::worker
