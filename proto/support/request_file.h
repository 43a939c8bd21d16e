// Requests as people write them: protobuf's JSON mapping, or its text format, or a .cu file.
//
// These check a request's form, and leave its meaning to the planner. An error gives the line and
// column, the field and the cure. Any encoding that DecodeText takes reads the same.

#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

#include "base/status.h"
#include "kcd/v1/request.pb.h"
#include "proto/support/source_file.h"

namespace kcd {

inline constexpr size_t kMaxRequestFileBytes = size_t{64} << 20;

// Whether the name ends as a request file's does: .json, .textproto or .txtpb, in either case.
bool HasRequestExtension(const std::filesystem::path& path);

// Errors start with the path.
absl::StatusOr<v1::CompileKernelRequest> ReadRequestFile(const std::filesystem::path& path,
                                                         const IncludeSearch& search = {});

// The contents of a request file. `name` gives the format by its extension; failing that, text
// that starts with a bracket is JSON. Given a `name`, CUDA source gets the files that it includes
// (see GatherIncludes).
absl::StatusOr<v1::CompileKernelRequest> ParseRequest(std::string_view bytes,
                                                      const std::filesystem::path& name = {},
                                                      const IncludeSearch& search = {});

}  // namespace kcd
