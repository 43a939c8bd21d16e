#include "daemon/worker/jit_link.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "daemon/worker/protocol.h"

namespace kcd::worker {
namespace {

namespace fs = std::filesystem;

constexpr int kSuccess = 0;
// A value of nvJitLinkInputType.
constexpr int kPtx = 2;

// With no cache, it does not load the driver.
constexpr const char* kNoCache = "-no-cache";

}  // namespace

// Declared here so that kcd builds without a toolkit's headers.
struct JitLink::Api {
  using Handle = struct OpaqueHandle*;
  using GetSize = int (*)(Handle, size_t*);
  using Get = int (*)(Handle, char*);

  int (*version)(unsigned*, unsigned*);
  int (*create)(Handle*, uint32_t, const char* const*);
  int (*destroy)(Handle*);
  int (*add)(Handle, int, const char*, size_t, const char*);
  int (*complete)(Handle);
  GetSize cubin_size, errors_size, log_size;
  Get cubin, errors, log;
};

std::optional<JitLink> JitLink::Load(const fs::path& nvrtc, Hello& hello) {
  const std::string name = fmt::format("libnvJitLink.so.{}", hello.major_version());
  const fs::path folder = nvrtc.parent_path();
  std::error_code absent;
  fs::path path = fs::canonical(folder / name, absent);
  // Each of CUDA 12's wheels has a folder of its own.
  if (absent) path = fs::canonical(folder / "../../nvjitlink/lib" / name, absent);
  const std::string stamp = FileStamp(path);
  void* const library = absent ? nullptr : dlopen(path.c_str(), RTLD_LAZY);
  if (library == nullptr) return std::nullopt;

  Api api{};
  bool whole = true;
  const auto bind = [&]<class Function>(Function& function, const std::string& symbol) {
    function = reinterpret_cast<Function>(dlsym(library, ("nvJitLink" + symbol).c_str()));
    whole &= function != nullptr;
  };
  bind(api.version, "Version");
  bind(api.create, "Create");
  bind(api.destroy, "Destroy");
  bind(api.add, "AddData");
  bind(api.complete, "Complete");
  bind(api.cubin_size, "GetLinkedCubinSize");
  bind(api.cubin, "GetLinkedCubin");
  bind(api.errors_size, "GetErrorLogSize");
  bind(api.errors, "GetErrorLog");
  bind(api.log_size, "GetInfoLogSize");
  bind(api.log, "GetInfoLog");
  unsigned major = 0;
  unsigned minor = 0;
  if (whole) api.version(&major, &minor);
  if (major != hello.major_version() || minor < hello.minor_version()) return std::nullopt;

  // The oldest do not know that option.
  const std::string oldest = fmt::format("-arch=sm_{}", std::ranges::min(hello.architectures()));
  Api::Handle handle = nullptr;
  const int result = api.create(&handle, 2, std::array{oldest.c_str(), kNoCache}.data());
  if (handle != nullptr) api.destroy(&handle);
  if (result != kSuccess) return std::nullopt;

  hello.mutable_assembler()->set_path(path.string());
  hello.mutable_assembler()->set_stamp(stamp);
  hello.set_assembler_version(fmt::format("{}.{}", major, minor));
  JitLink loaded;
  loaded.api_ = std::make_shared<const Api>(api);
  return loaded;
}

std::optional<std::string> JitLink::Adapt(std::string_view ptx) {
  const auto has = [&](std::string_view text) { return ptx.find(text) != ptx.npos; };
  // ptxas makes calls of all but the first. Any other call is of a rare case, such as a huge angle.
  constexpr std::array kUnsuited = {"mma.",    "div.rn.", "rcp.rn.", "sqrt.rn.", "rsqrt.approx.f64",
                                    "div.s64", "div.u64", "rem.s64", "rem.u64"};
  const bool works_as_warps = has("shfl.sync") || has("bar.sync");
  if (std::ranges::any_of(kUnsuited, has) || (works_as_warps && has("call.uni")))
    return std::nullopt;

  // So many threads can launch with any number of registers.
  constexpr int kMostUnboundThreads = 256;
  constexpr std::string_view kBound = ".maxntid ";
  std::string adapted(ptx);
  for (size_t at = adapted.find(kBound); at != adapted.npos; at = adapted.find(kBound, at + 1)) {
    const size_t length = adapted.find('\n', at) - at;
    if (std::string_view(adapted).substr(at + length).starts_with("\n.minnctapersm")) continue;
    if (std::stoi(adapted.substr(at + kBound.size(), length)) > kMostUnboundThreads)
      return std::nullopt;
    adapted.erase(at, length);
  }
  return adapted;
}

JitLink::Output JitLink::Assemble(const std::string& ptx, const std::string& target) const {
  const std::string architecture = "-arch=" + target;
  const std::array options = {architecture.c_str(), kNoCache, "-verbose", "-Xptxas=-v"};
  Api::Handle handle = nullptr;
  const bool succeeded = api_->create(&handle, options.size(), options.data()) == kSuccess &&
                         api_->add(handle, kPtx, ptx.c_str(), ptx.size(), "ptx") == kSuccess &&
                         api_->complete(handle) == kSuccess;
  if (handle == nullptr) return {.log = "error: nvJitLink cannot start"};
  const auto fetch = [&](Api::GetSize get_size, Api::Get get) {
    size_t size = 0;
    if (get_size(handle, &size) != kSuccess) return std::string();
    std::string bytes(size, '\0');
    return size > 0 && get(handle, bytes.data()) == kSuccess ? bytes : std::string();
  };
  Output output = {.log =
                       fetch(api_->errors_size, api_->errors) + fetch(api_->log_size, api_->log)};
  std::erase(output.log, '\0');
  if (succeeded) output.image = fetch(api_->cubin_size, api_->cubin);
  api_->destroy(&handle);
  return output;
}

}  // namespace kcd::worker
