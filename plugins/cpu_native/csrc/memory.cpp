#include "memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <new>
#include <vector>

namespace treadle {
namespace {

// A preference, so that a full node spills onto another and the process is not killed.
int bind_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes, int node) {
  constexpr int kMostNodes = 1024;  // Linux's own limit
  if (node < 0 || node >= kMostNodes) return EINVAL;
#ifdef SYS_mbind
  constexpr long kPreferred = 1, kBits = 8 * sizeof(unsigned long);
  std::vector<unsigned long> mask(node / kBits + 1);
  mask.back() = 1ul << node % kBits;
  const long bits = mask.size() * kBits + 1;  // the kernel reads one fewer than it is told
  return syscall(SYS_mbind, start, bytes, kPreferred, mask.data(), bits, 0l) == 0 ? 0 : errno;
#else
  return ENOSYS;
#endif
}

}  // namespace

int binding_error(int node) {
  void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return errno;
  const int error = bind_pages(page, 1, node);
  munmap(page, 1);
  return error;
}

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
  allocated_ += bytes;
  if (kExactSizes) return allocate_pages(bytes);
  if (!chunk_ || used_ + bytes > size_) {
    const size_t size = std::max<size_t>(bytes, 256 << 20);
    chunk_ = allocate_pages(size);
    if (node_ != kAnyNode) bind_pages(chunk_.get(), size, node_);
    size_ = size;
    used_ = 0;
  }
  Bytes part(chunk_, chunk_.get() + used_);
  used_ += (bytes + 63) / 64 * 64;
  return part;
}

}  // namespace treadle
