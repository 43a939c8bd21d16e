#include "tests/support/nvrtc.h"

#include <dlfcn.h>

#include <filesystem>
#include <vector>

#include "base/locations.h"

namespace kcd::test {
namespace {

absl::StatusOr<void*> OpenNvrtc() {
  KCD_ASSIGN_OR_RETURN(const std::filesystem::path path, FindNvrtc());
  for (const auto& entry : std::filesystem::directory_iterator(path.parent_path())) {
    if (entry.path().filename().string().starts_with("libnvrtc-builtins.so.")) {
      dlopen(entry.path().c_str(), RTLD_LAZY);
    }
  }
  void* library = dlopen(path.c_str(), RTLD_LAZY);
  if (library == nullptr) return FailedPrecondition("{}", dlerror());
  return library;
}

template <class... Args>
int Call(void* library, const char* name, Args... args) {
  return reinterpret_cast<int (*)(Args...)>(dlsym(library, name))(args...);
}

std::string Fetch(void* library, const std::string& getter, void* program) {
  size_t size = 0;
  Call(library, (getter + "Size").c_str(), program, &size);
  std::string bytes(size, '\0');
  if (size != 0) Call(library, getter.c_str(), program, bytes.data());
  return bytes;
}

}  // namespace

absl::StatusOr<Compiled> CompileWithNvrtc(const v1::ModuleInputs& inputs,
                                          const std::string& target) {
  static const absl::StatusOr<void*> opened = OpenNvrtc();
  KCD_ASSIGN_OR_RETURN(void* nvrtc, opened);

  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const v1::SourceFile& header : inputs.headers()) {
    names.push_back(header.name().c_str());
    texts.push_back(header.text().c_str());
  }
  const std::string architecture =
      fmt::format("--gpu-architecture={}{}", inputs.ptx() ? "compute" : "sm", target.substr(2));
  std::vector<const char*> options{architecture.c_str(), "--ptxas-options=-v"};
  for (const std::string& option : inputs.options()) options.push_back(option.c_str());
  int major = 0;
  int minor = 0;
  Call(nvrtc, "nvrtcVersion", &major, &minor);
  if (std::pair(major, minor) >= std::pair(12, 9)) options.push_back("--no-cache");

  void* program = nullptr;
  Call(nvrtc, "nvrtcCreateProgram", &program, inputs.source().text().c_str(),
       inputs.source().name().c_str(), static_cast<int>(names.size()), texts.data(), names.data());
  const int result =
      Call(nvrtc, "nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());
  Compiled compiled{.log = Fetch(nvrtc, "nvrtcGetProgramLog", program)};
  if (compiled.log.ends_with('\0')) compiled.log.pop_back();
  if (result == 0)
    compiled.image = Fetch(nvrtc, inputs.ptx() ? "nvrtcGetPTX" : "nvrtcGetCUBIN", program);
  if (inputs.ptx()) std::erase(compiled.image, '\0');
  Call(nvrtc, "nvrtcDestroyProgram", &program);
  if (result != 0) return absl::InvalidArgumentError(compiled.log);
  return compiled;
}

}  // namespace kcd::test
