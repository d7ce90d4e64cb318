#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace treadle {

Bytes allocate_pages(size_t bytes) {
  if (kExactSizes) {
    constexpr std::align_val_t kAlignment{64};
    return Bytes(new (kAlignment) char[bytes](),
                 [=](char* p) { operator delete[](p, kAlignment); });
  }
  constexpr size_t kHugePage = 2 << 20;
  const size_t mapped = bytes + kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  char* aligned = static_cast<char*>(start) + -uintptr_t(start) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  return Bytes(aligned, [=](char*) { munmap(start, mapped); });
}

Bytes Arena::allocate(size_t bytes) {
  if (kExactSizes) return allocate_pages(bytes);
  if (!chunk_ || used_ + bytes > size_) {
    const size_t size = std::max<size_t>(bytes, 256 << 20);
    chunk_ = allocate_pages(size);
    size_ = size;
    used_ = 0;
  }
  Bytes part(chunk_, chunk_.get() + used_);
  used_ += (bytes + 63) / 64 * 64;
  return part;
}

}  // namespace treadle
