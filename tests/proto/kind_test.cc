#include "proto/support/kind.h"

#include <filesystem>
#include <set>

#include "base/file.h"
#include "proto/support/request_file.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

using Request = v1::CompileKernelRequest;
using Strings = std::vector<std::string>;

// Whether C++ text uses protobuf's accessors or constants for a kind of kernel. `source` is exempt:
// a user's own CUDA has features, and limits of trust, that no generated kernel shares.
bool NamesAKind(const std::string& text) {
  const auto& kinds = *Request::descriptor()->FindOneofByName("kernel");
  for (int i = 0; i < kinds.field_count(); ++i) {
    const std::string name(kinds.field(i)->name());
    if (name == "source") continue;
    for (const std::string& use :
         {"has_" + name + "(", "mutable_" + name + "(", "." + name + "()", ">" + name + "()",
          "::k" + std::string(kinds.field(i)->message_type()->name())}) {
      if (text.find(use) != std::string::npos) return true;
    }
  }
  return false;
}

TEST_CASE("Outside kernels/, only the schema's own code tells generated kinds of kernel apart") {
  const std::filesystem::path root = KCD_SOURCE_DIR;
  std::set<std::string> naming;
  for (const char* part : {"base", "cache", "client", "daemon", "proto"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root / part)) {
      const std::filesystem::path& path = entry.path();
      if (path.extension() != ".cc" && path.extension() != ".h") continue;
      if (NamesAKind(Must(ReadFile(path, 1 << 20)))) naming.insert(path.filename());
    }
  }
  // The last two write requests of their own, as any frontend does.
  CHECK(naming ==
        std::set<std::string>{"kind.cc", "request_digest.cc", "comparer.cc", "doctor.cc"});
}

TEST_CASE("A request's code is found at any depth, and replaced without touching other fields") {
  Request request = Must(ParseRequest(R"(source {
    code: "a" name: "n" headers { name: "h" text: "b" } tree { files { path: "p" text: "c" } } })"));
  CHECK(CodeOf(request) == Strings{"a", "b", "c"});
  SetCode(Strings{"x", "", "z"}, request);
  CHECK(request.SerializeAsString() == Must(ParseRequest(R"(source {
    code: "x" name: "n" headers { name: "h" } tree { files { path: "p" text: "z" } } })"))
                                           .SerializeAsString());
  CHECK(CodeOf(Must(ParseRequest(R"(attention { mask_mod: "m" })"))) == Strings{"", "m"});
  CHECK(CodeOf(Request()).empty());
}

TEST_CASE("Outputs and options are read by name, and a kind that lacks the field has none") {
  Request reduction = Must(ParseRequest(R"(reduction { outputs: ["a", "b"] keepdim: true })"));
  CHECK(OutputNames(reduction) == Strings{"a", "b"});
  SetOutputNames(Strings{"c"}, reduction);
  CHECK(OutputNames(reduction) == Strings{"c"});
  CHECK(HasOption(reduction, "keepdim"));
  CHECK_FALSE(HasOption(reduction, "deterministic"));
  CHECK_FALSE(HasOption(reduction, "outputs"));

  Request attention = Must(ParseRequest("attention { deterministic: true }"));
  SetOutputNames(Strings{"c"}, attention);
  CHECK(OutputNames(attention).empty());
  CHECK(HasOption(attention, "deterministic"));
  CHECK_FALSE(HasOption(attention, "backward"));
}

}  // namespace
}  // namespace kcd::test
