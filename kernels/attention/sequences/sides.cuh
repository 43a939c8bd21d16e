// Parameters of index_sequences.cuh.

#pragma once

#include "kernels/attention/common/sequence_tables.cuh"

namespace kcd {

// A result whose rows outside the sequences get `word`. It is written in units of 2, 4 or 16 bytes.
struct Filled {
  char* data;
  // Of a batch entry, a head, a row and a unit, in bytes.
  long long strides[4];
  // How many a row has, or 0 if there is no such result.
  int units;
  int unit_bytes;
  unsigned word;
};

// The queries, or the keys.
struct Side {
  IntTable starts;
  IntTable lengths;
  // The rows of a batch entry, or those that a row of the page table has room for.
  int rows;
  // The longest that a sequence may be.
  int most;
  int heads;
  Filled results[3];
};

}  // namespace kcd
