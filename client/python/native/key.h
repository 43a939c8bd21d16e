// Builds the key under which a dict remembers a call.

#pragma once

#include <cstdint>
#include <vector>

#include "client/python/native/python.h"

namespace kcd::python {

// Two keys are equal if the same words and equal objects were added to them, in the same order.
class Key {
 public:
  Key() { words_.reserve(kUsualWords); }

  void Add(int64_t word) { words_.push_back(word); }
  void Add(std::span<const int64_t> words) {
    words_.insert(words_.end(), words.begin(), words.end());
  }
  // Only for an object that lasts as long as the process.
  void AddIdentity(const void* object) { Add(reinterpret_cast<intptr_t>(object)); }
  void AddHashable(Ref object) { objects_.push_back(std::move(object)); }

  // It is bytes, or a tuple if objects were added.
  Ref Finish() && {
    Ref bytes(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_.data()),
                                        std::ssize(words_) * Py_ssize_t{sizeof(int64_t)}));
    if (!bytes || objects_.empty()) return bytes;
    objects_.push_back(std::move(bytes));
    return TupleOf(objects_);
  }

 private:
  static constexpr size_t kUsualWords = 120;

  std::vector<int64_t> words_;
  std::vector<Ref> objects_;
};

}  // namespace kcd::python
