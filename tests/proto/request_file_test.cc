#include "proto/support/request_file.h"

#include "absl/strings/str_replace.h"
#include "base/file.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

constexpr std::string_view kJson = R"({
  "tensors": [{"name": "x", "dtype": "float32", "shape": [64, 32]}],
  "pointwise": {"code": "out = x", "outputs": ["out"]}
})";

constexpr std::string_view kText = R"(# A comment.
tensors { name: "x" dtype: "float32" shape: [64, 32] }
pointwise { code: "out = x" outputs: "out" }
)";

std::string Edited(std::string_view text, const char* from, const char* to) {
  REQUIRE(text.find(from) != std::string_view::npos);
  return absl::StrReplaceAll(std::string(text), {{from, to}});
}

std::string Refusal(const char* from, const char* to) {
  return Failure(ParseRequest(Edited(kJson, from, to)));
}

std::string Utf16(std::string_view ascii) {
  std::string wide = "\xff\xfe";
  for (const char c : ascii) wide += {c, '\0'};
  return wide;
}

TEST_CASE("A request reads the same however it was saved") {
  const v1::CompileKernelRequest clean = Must(ParseRequest(kJson));
  CHECK(clean.tensors(0).shape(1) == 32);
  for (const std::string& text : {std::string(kJson), std::string(kText)}) {
    for (const std::string& saved : {text, "\xef\xbb\xbf" + text, Edited(text, "\n", "\r\n"),
                                     Utf16(Edited(text, "\n", "\r\n"))}) {
      CHECK(Must(ParseRequest(saved)).SerializeAsString() == clean.SerializeAsString());
    }
  }
  for (const char* sizes : {R"(["64", 32])", "[64.0, 3.2e1]"}) {
    CHECK(Must(ParseRequest(Edited(kJson, "[64, 32]", sizes))).SerializeAsString() ==
          clean.SerializeAsString());
  }
  CHECK(Must(ParseRequest(R"({"clampIndices": true, "attention": null})")).clamp_indices());
}

TEST_CASE("A wrong field is named with its line, column and cure") {
  CHECK(Refusal("shape", "shpae") ==
        "line 2, column 49: tensors[0]: unknown field `shpae`; did you mean `shape`?");
  CHECK(Refusal("32]", "3.5]") ==
        "line 2, column 63: tensors[0].shape[1]: expected a whole number that fits in 64 bits, but "
        "found `3.5`");
  CHECK_THAT(Refusal("32]", "9223372036854775808]"), Has("fits in 64 bits"));
  CHECK_THAT(Refusal("32]", "null]"), Has("shape[1]"));
  CHECK_THAT(Refusal("32]", "[32]]"), Has("found a list"));
  CHECK_THAT(Refusal(R"(["out"])", R"("out")"), Has("pointwise.outputs: expected a list"));
  CHECK_THAT(Refusal(R"("float32")", "32"), Has("tensors[0].dtype: expected a string"));
  CHECK_THAT(Refusal(R"("pointwise")", R"("mask_mod": "", "pointwise")"),
             Has("belongs inside `attention`"));
  CHECK_THAT(Refusal(R"("pointwise")", R"("attention": {}, "pointwise")"),
             Has("`attention` is given too"));
  CHECK_THAT(Refusal(R"("dtype")", R"("shape": [1], "dtype")"), Has("`shape` is given twice"));
  CHECK_THAT(Failure(ParseRequest(R"({"clamp_indices": true, "clampIndices": false})")),
             Has("given twice"));
  CHECK_THAT(Failure(ParseRequest(Edited(kText, "shape", "shpae"))),
             Has("line 2") && Has("did you mean `shape`"));
}

TEST_CASE("The usual slips in JSON are named") {
  CHECK(Refusal("32]", "32,]") == "line 2, column 66: JSON allows no comma before `]`; remove it");
  CHECK_THAT(Refusal(R"(["out"]})", R"(["out"]},)"), Has("line 4") && Has("no comma before `}`"));
  CHECK_THAT(Refusal(R"("x",)", "“x”,"), Has("line 2, column 24: a character outside quotes"));
  CHECK_THAT(Refusal(R"("x",)", "'x',"), Has("not single ones"));
  CHECK_THAT(Refusal(R"("x",)", R"("x")"), Has("a comma or a closing bracket is missing"));
  CHECK_THAT(Refusal(R"("name")", "name"), Has("`name` is not JSON"));
  CHECK_THAT(Refusal("  \"pointwise", "  // why\n  \"pointwise"),
             Has("line 3, column 3: JSON has no comments"));
  CHECK_THAT(Refusal("  \"pointwise", "\u00a0 \"pointwise"), Has("not ASCII"));
  CHECK_THAT(Refusal("[64, 32]", "(64, 32)"), Has("square brackets"));
  CHECK_THAT(Refusal("out = x", "y = x\nout = y"), Has("write a line break as \\n"));
  CHECK_THAT(Failure(ParseRequest(R"({"clamp_indices": True})")), Has("true, false and null"));
  CHECK_THAT(Failure(ParseRequest(R"({"attention": {"scale": NaN}})")), Has("with the quotes"));
  CHECK_THAT(Failure(ParseRequest("{}\n{}")), Has("line 2") && Has("one request"));
  CHECK_THAT(Failure(ParseRequest(std::string(100000, '['))), Has("one JSON object"));
  CHECK_THAT(Failure(ParseRequest(" \n")), Has("empty"));
}

TEST_CASE("JSON that is cut anywhere is refused with a line") {
  for (size_t length = 1; length < kJson.size(); ++length) {
    CHECK_THAT(Failure(ParseRequest(kJson.substr(0, length))), Has("line "));
  }
}

TEST_CASE("A file's errors start with its path") {
  const ScratchFolder folder;
  const std::string path = folder / "request.JSON";
  CHECK_THAT(Failure(ReadRequestFile(path), absl::StatusCode::kNotFound), Has(path));
  Must(WriteFileAtomically(path, "tensors {}"));
  CHECK_THAT(Failure(ReadRequestFile(path)), Has(path + ": line 1, column 1: "));
  std::filesystem::resize_file(path, kMaxRequestFileBytes + 1);
  CHECK_THAT(Failure(ReadRequestFile(path), absl::StatusCode::kOutOfRange), Has("limit"));
}

}  // namespace
}  // namespace kcd::test
