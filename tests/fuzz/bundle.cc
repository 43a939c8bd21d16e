// Any bytes are refused, or are a bundle that gives only checked artifacts and can be written
// again.

#include "client/cpp/bundle/bundle_set.h"
#include "client/cpp/runtime/plan_check.h"
#include "proto/support/bundle_file.h"
#include "proto/support/envelope.h"
#include "proto/support/request_digest.h"
#include "tests/fuzz/fuzz.h"

namespace kcd::fuzz {

void Try(std::string_view input) {
  DecodeBundle(input).IgnoreError();

  // No mutation passes the checksum, so the input also stands for the message behind it.
  absl::StatusOr<v1::Bundle> bundle =
      DecodeBundle(Envelope{.magic = "\x89KCB\r\n\x1a\n", .version = 1}.Seal(input));
  if (!bundle.ok()) return;
  BundleWriter writer;
  for (v1::BundleEntry& entry : *bundle->mutable_entries()) {
    // Nor does one of a request match the index.
    entry.set_request_digest(
        std::string(Bytes(RequestDigest(entry.artifact().provenance().request()))));
    writer.Add(*bundle, entry).IgnoreError();
  }
  Require(DecodeBundle(*writer.Encode()).ok(), "what is written can be read");

  client::BundleSet bundles;
  bundles.Add("fuzz", *bundle);
  for (const v1::BundleEntry& entry : bundle->entries()) {
    const auto found = bundles.Find(entry.artifact().provenance().request());
    Require(!found.ok() || client::DecodeAndCheck(*found).ok(), "what is served passes the checks");
  }
}

}  // namespace kcd::fuzz
