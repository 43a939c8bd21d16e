// Passes for NVRTC 13.0, and misbehaves to order. It answers for NVML too, with one A100.
// It knows sm_80, sm_90 and sm_107, of which kcd has no facts.
//
// Each compile but the warm-up adds its process id to the file `compiles` beside the library. Then
// it does what `order-PID` there says, which it empties, or failing that what `order` says:
//
//   succeed   gives an image made of the options and the source
//   spill     succeeds, and reports spilled registers
//   reject    fails with a long log that is not UTF-8
//   crash     dies of SIGSEGV
//   eat       takes up to 1 GiB of memory, and never ends
//   wait      waits for another order

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <string>
#include <vector>

namespace {

// A worker answers NVRTC's calls of getpid with a constant.
std::string ProcessId() { return std::to_string(syscall(SYS_getpid)); }

constexpr int kCompilationError = 6;

struct Program {
  std::string name;
  std::string image;
  std::string log;
};

std::filesystem::path Folder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&Folder), &info);
  return std::filesystem::path(info.dli_fname).parent_path();
}

// Opened when the version is asked for, since the worker enters its sandbox after that.
struct Files {
  int compiles = open((Folder() / "compiles").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  int order = open((Folder() / "order").c_str(), O_RDONLY | O_CLOEXEC);
  int own_order =
      open((Folder() / ("order-" + ProcessId())).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
};

const Files& OpenFiles() {
  static const Files files;
  return files;
}

std::string Read(int file) {
  std::array<char, 17> word{};
  return pread(file, word.data(), word.size() - 1, 0) > 0 ? word.data() : "";
}

std::string AwaitOrder() {
  while (true) {
    std::string order = Read(OpenFiles().own_order);
    if (order.empty()) {
      order = Read(OpenFiles().order);
    } else if (ftruncate(OpenFiles().own_order, 0) != 0) {
      return "crash";
    }
    if (order != "wait") return order;
    usleep(2000);
  }
}

[[noreturn]] void Eat() {
  std::vector<std::string> eaten;
  while (true) {
    if (eaten.size() < 1024) eaten.emplace_back(size_t{1} << 20, 'x');
    usleep(1000);
  }
}

// PTX with each routine that the source names.
std::string EmptyRoutines(std::string_view source) {
  std::string ptx = ".version 8.0\n";
  for (size_t at = 0; (at = source.find("kcd_routine_", at)) != source.npos; ++at) {
    ptx += ".entry ";
    ptx += source.substr(at, source.find_first_of("( ", at) - at);
    ptx += "() {\n}\n";
  }
  return ptx;
}

template <class T, class U>
int Give(T* out, U value) {
  *out = value;
  return 0;
}

int Give(char* out, const std::string& bytes) {
  bytes.copy(out, bytes.size());
  return 0;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  OpenFiles();
  return Give(major, 13) + Give(minor, 0);
}
const char* nvrtcGetErrorString(int) { return "error"; }
int nvrtcGetNumSupportedArchs(int* count) { return Give(count, 3); }
int nvrtcGetSupportedArchs(int* list) {
  return Give(list, 80) + Give(list + 1, 90) + Give(list + 2, 107);
}

int nvrtcCreateProgram(Program** program, const char* source, const char* name, int,
                       const char* const*, const char* const*) {
  return Give(program, new Program{name, source});
}

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  if (program->name == "warm_up.cu") return 0;
  for (int i = 0; i < count; ++i) program->image += options[i];
  if (program->image.find("--gpu-architecture=compute_") != std::string::npos)
    program->image = EmptyRoutines(program->image);
  const std::string line = ProcessId() + '\n';
  if (write(OpenFiles().compiles, line.data(), line.size()) < 0) return kCompilationError;

  const std::string order = AwaitOrder();
  if (order == "crash") {
    std::signal(SIGSEGV, SIG_DFL);  // A sanitizer has a handler.
    std::raise(SIGSEGV);
  }
  if (order == "eat") Eat();
  if (order == "spill") {
    program->log =
        "ptxas info    : Compiling entry function 'k' for 'sm_90a'\n"
        "ptxas info    : Function properties for k\n"
        "    320 bytes stack frame, 240 bytes spill stores, 280 bytes spill loads\n";
  }
  if (order != "reject") return 0;
  program->log = "k.cu(1): error: no \xff such thing\n" + std::string(100000, '.');
  return kCompilationError;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) {
  return Give(size, program->log.size() + 1);
}
int nvrtcGetProgramLog(Program* program, char* log) { return Give(log, program->log); }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return Give(size, program->image.size()); }
int nvrtcGetCUBIN(Program* program, char* image) { return Give(image, program->image); }
int nvrtcGetPTXSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetPTX(Program* program, char* image) { return nvrtcGetCUBIN(program, image); }
int nvrtcAddNameExpression(Program*, const char*) { return 0; }
int nvrtcGetLoweredName(Program*, const char* name, const char** symbol) {
  return Give(symbol, name);
}

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return Give(count, 1U); }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) { return Give(device, nullptr); }
int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  return Give(major, 8) + Give(minor, 0);
}

}  // extern "C"
