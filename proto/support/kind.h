// What code outside kernels/ may know of a request's kind of kernel.
//
// Most is read from the kind's message by reflection, so a new kind is served if its fields keep to
// the names below. The rest is in `KindTraits`, whose defaults suit a kind that has no row. No
// request need be valid.

#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kcd/v1/request.pb.h"

namespace kcd {

// Such as "attention". It is "kernel" if the request names none.
std::string KindName(const v1::CompileKernelRequest& request);

// Whether the kind has a bool of this name, and it is true.
bool HasOption(const v1::CompileKernelRequest& request, const std::string& name);

// The kind's strings, at any depth, that are named `code` or `text` or end in `_mod`, in the
// schema's order. They are CUDA C++ in a `source`, and expressions in any other kind.
std::vector<std::string> CodeOf(const v1::CompileKernelRequest& request);
// `code` has as many elements as CodeOf gives.
void SetCode(std::span<const std::string> code, v1::CompileKernelRequest& request);

// The kind's `outputs`, which are names that its code assigns. A kind without that field has none,
// and SetOutputNames leaves it alone.
std::vector<std::string> OutputNames(const v1::CompileKernelRequest& request);
void SetOutputNames(std::span<const std::string> names, v1::CompileKernelRequest& request);

// For messages, as in "the pointwise kernel `out = 2 * x`".
std::string DescribeKind(const v1::CompileKernelRequest& request);

// The plan's scalars that the request does not list, each with the default that it gives them.
std::map<std::string, double> ImpliedScalars(const v1::CompileKernelRequest& request);

// What kcd/v1/request.proto says of a kind only in its comments.
struct KindTraits {
  bool runs_on_host = false;
  // Whether kernels/tools/ can check its results.
  bool has_reference = false;
  // The tensors whose last size selects a kernel. Tuning keys hold it exactly, so this must not
  // change for a kind that has been released.
  std::vector<std::string_view> exact_last_size;
  // The tensor to whose dtype it rounds the operands of matrix products, if there is one.
  std::string_view rounds_like;
};
const KindTraits& TraitsOf(const v1::CompileKernelRequest& request);

}  // namespace kcd
