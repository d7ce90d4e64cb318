// Large allocations: zeroed, on huge pages where the system has them, and resident only once used.
#pragma once

#include <cstddef>
#include <memory>

namespace treadle {

using Bytes = std::shared_ptr<char>;

Bytes allocate_pages(size_t bytes);

// Lays weights end to end, so that small ones share huge pages.
class Arena {
 public:
  Bytes allocate(size_t bytes);

 private:
  Bytes chunk_;
  size_t size_ = 0, used_ = 0;
};

// Working memory that only grows. Growing discards its contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_) {
      memory_ = allocate_pages(2 * count * sizeof(T));
      size_ = 2 * count * sizeof(T);
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  Bytes memory_;
  size_t size_ = 0;
};

}  // namespace treadle
