// Whether two failures are one, though the code has moved or the sizes differ.

#pragma once

#include "kcd/v1/repro.pb.h"

namespace kcd::cli {

// A compiler's first error must be the same, and `now` may have no error that `before` lacks. In
// the user's `own_source` it must also stand on a line with the same text or the same number.
bool FailsAlike(const v1::Repro::Failure& before, const v1::Repro::Failure& now, bool own_source);

}  // namespace kcd::cli
