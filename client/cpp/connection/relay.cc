#include "client/cpp/connection/relay.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <limits>
#include <thread>

#include "base/file.h"
#include "base/locations.h"
#include "client/cpp/connection/child.h"

namespace kcd::client {

absl::StatusOr<v1::CompileKernelResponse> CompileThroughRelay(
    const Options& options, const v1::CompileKernelRequest& request, const Hooks& hooks) {
  KCD_ASSIGN_OR_RETURN(const std::filesystem::path kcdctl, FindProgram("kcdctl"));
  // Unlike pipes, files in memory cannot fill up or raise SIGPIPE.
  const UniqueFd input(memfd_create("kcd-request", MFD_CLOEXEC));
  const UniqueFd output(memfd_create("kcd-response", MFD_CLOEXEC));
  if (!input || !output) return ErrnoStatus(errno, "cannot make a file in memory");
  KCD_RETURN_IF_ERROR(WriteAll(input.get(), request.SerializeAsString()));
  lseek(input.get(), 0, SEEK_SET);

  KCD_ASSIGN_OR_RETURN(Child relay,
                       Child::Spawn({kcdctl, std::string(kRelayCommand), options.address,
                                     options.system_socket, options.nvrtc_fallback},
                                    {input.get(), output.get(), -1}));
  while (!relay.HasExited()) {
    KCD_RETURN_IF_ERROR(hooks.Poll());
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }

  KCD_ASSIGN_OR_RETURN(
      const std::string answer,
      ReadFile(fmt::format("/proc/self/fd/{}", output.get()), std::numeric_limits<int>::max()));
  if (!answer.empty() && answer[0] != 0) {
    return absl::Status(static_cast<absl::StatusCode>(answer[0]), answer.substr(1));
  }
  v1::CompileKernelResponse response;
  if (answer.empty() || !response.ParseFromString(answer.substr(1))) {
    return absl::InternalError(
        fmt::format("this process was forked, so it compiles through {}, which gave no answer",
                    kcdctl.string()));
  }
  return response;
}

absl::Status ServeRelay(Options options) {
  v1::CompileKernelRequest request;
  if (!request.ParseFromFileDescriptor(STDIN_FILENO)) return InvalidArgument("no request was sent");
  const auto response = Connection(std::move(options)).Compile(std::move(request), {});
  std::string answer(1, static_cast<char>(response.status().code()));
  answer += response.ok() ? response->SerializeAsString() : std::string(Message(response.status()));
  return WriteAll(STDOUT_FILENO, answer);
}

}  // namespace kcd::client
