// NumPy's .npy files.

#pragma once

#include <string>
#include <string_view>

#include "base/status.h"
#include "client/cli/support/elements.h"

namespace kcd::cli {

// Takes format versions 1 to 3, either byte order, and C or Fortran order. NumPy has no name for
// bfloat16 or the float8 types, and saves them as raw bytes: those are read as `raw_dtype`.
absl::StatusOr<Array> ParseNpy(std::string_view file, DType raw_dtype);

// The types that NumPy lacks are written as float32, which holds them exactly.
std::string EncodeNpy(const Array& array);

}  // namespace kcd::cli
