// The ways in which a repro can be made smaller. A pass only proposes: it need not know whether a
// candidate is valid.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/repro/launch.h"

namespace kcd::cli {

// Numbered edits of one repro, the boldest first.
struct Edits {
  size_t count = 0;
  // The repro with the edits from `begin` up to `end` made. Several threads may call it at once.
  std::function<std::optional<Repro>(size_t begin, size_t end)> make;
  // Whether more than one can be made at a time.
  bool combine = false;
};

// Its argument outlives what it returns.
using Pass = std::function<Edits(const Repro&)>;

// text_passes.cc. These work on any code.
Edits DropLines(const Repro& repro);
Edits DropBlocks(const Repro& repro);
Edits DropRunsOfLines(const Repro& repro);
// These three change the user's lines, so they leave a source alone that has only a few.
Edits ZeroValues(const Repro& repro);
Edits ZeroNames(const Repro& repro);
Edits DropTokens(const Repro& repro);
size_t CountLines(const Repro& repro);

// code_passes.cc, for expressions.
Edits BypassOperations(const Repro& repro);
Edits ReplaceOperations(const Repro& repro);
// Makes a part of the code an input that holds its values. `compute` is as Runner::Compute.
Edits BakeOperations(const Repro& repro, std::function<absl::StatusOr<Repro>(Repro)> compute);
size_t CountOperations(const Repro& repro);

// operand_passes.cc.
Edits DropOperands(const Repro& repro);
Edits DropOptions(const Repro& repro);
Edits ShrinkShapes(const Repro& repro);
Edits PlainLayouts(const Repro& repro);
// Removes what an edit has left without a use, or has made stale.
void Tidy(Repro& repro);

}  // namespace kcd::cli
