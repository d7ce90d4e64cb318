// Large allocations: zeroed, on huge pages where the system has them, and resident only once used.
#pragma once

#include <array>
#include <cstddef>
#include <memory>

namespace treadle {

using Bytes = std::shared_ptr<char>;

// AddressSanitizer sees an overrun only at the end of a heap block of exactly the size asked for.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactSizes = true;
#else
constexpr bool kExactSizes = false;
#endif

Bytes allocate_pages(size_t bytes);

constexpr int kAnyNode = -1;

// Zero if memory can be bound to this NUMA node, and otherwise the system's error number.
int binding_error(int node);

// Lays weights end to end, so that small ones share huge pages.
class Arena {
 public:
  // Where binding is refused, a page goes to the node of the thread that first touches it.
  explicit Arena(int node = kAnyNode) : node_(node) {}

  Bytes allocate(size_t bytes);
  int node() const { return node_; }
  size_t allocated() const { return allocated_; }

 private:
  int node_;
  Bytes chunk_;
  size_t size_ = 0, used_ = 0, allocated_ = 0;
};

// Working memory that only grows. Growing discards its contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > size_ || kExactSizes) {
      const size_t size = kExactSizes ? bytes : 2 * bytes;
      memory_ = allocate_pages(size);
      size_ = size;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

  // Parts of these sizes, each of which starts a cache line.
  template <size_t Count>
  std::array<char*, Count> reserve_parts(const size_t (&bytes)[Count]) {
    size_t offsets[Count], end = 0;
    for (size_t i = 0; i < Count; i++) {
      offsets[i] = (end + 63) / 64 * 64;
      end = offsets[i] + bytes[i];
    }
    char* memory = reserve<char>(end);
    std::array<char*, Count> parts;
    for (size_t i = 0; i < Count; i++) parts[i] = memory + offsets[i];
    return parts;
  }

 private:
  Bytes memory_;
  size_t size_ = 0;
};

}  // namespace treadle
