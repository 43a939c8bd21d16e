// The bundles that a process has loaded, and the choice among their artifacts.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kcd/v1/bundle.pb.h"

namespace kcd::client {

// FAILED_PRECONDITION if the bundle holds native code, unless it is `trusted`. The message names
// KCD_TRUST_HOST_CODE, and `how` if the caller has another way to allow it.
absl::Status CheckTrusted(const v1::Bundle& bundle, bool trusted, std::string_view how);

// One line that tells a person which kernel is meant.
std::string DescribeKernel(const v1::CompileKernelRequest& request);

// Copies share their bundles, and any thread may search one.
class BundleSet {
 public:
  // `bundle` is from DecodeBundle. It replaces an earlier one of the same name.
  void Add(std::string name, v1::Bundle bundle);

  bool empty() const { return bundles_.empty(); }

  // The bytes of the artifact that serves `request` best. NOT_FOUND says what is missing, and why
  // others do not serve.
  absl::StatusOr<std::string> Find(const v1::CompileKernelRequest& request) const;

 private:
  struct Loaded {
    std::string name;
    v1::Bundle bundle;
    std::multimap<std::string_view, const v1::BundleEntry*> by_digest;
  };

  absl::Status Missing(const v1::CompileKernelRequest& request,
                       const std::vector<std::string>& reasons) const;

  // The latest first.
  std::vector<std::shared_ptr<const Loaded>> bundles_;
};

}  // namespace kcd::client
