#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

namespace emulator {
namespace {

constexpr u64 kChunk = 16 << 20;

// Never destroyed, because Python frees arrays until the very end of the process.
auto& allocations = *new std::map<u64, Allocation>;

u8* map(void* where, u64 size, int flags, int file) {
  void* pages = mmap(where, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE | flags, file, 0);
  if (pages == MAP_FAILED) fail("host out of memory", kHost, "cannot map %lu bytes", size);
  return static_cast<u8*>(pages);
}

// A file of kChunk equal bytes. Any number of copy-on-write mappings share its pages.
int pattern_file(u8 value) {
  static std::map<u8, int> files;
  if (!files.contains(value)) {
    int file = memfd_create("pattern", MFD_CLOEXEC);
    bool sized = file >= 0 && ftruncate(file, kChunk) == 0;
    void* pages = sized ? mmap(nullptr, kChunk, PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    if (pages == MAP_FAILED) fail("host out of memory", kHost, "cannot create a pattern file");
    memset(pages, value, kChunk);
    munmap(pages, kChunk);
    files[value] = file;
  }
  return files[value];
}

}  // namespace

u8* map_sparse(u64 size) { return map(nullptr, size, MAP_ANONYMOUS, -1); }

void fill_sparse(u8* begin, u8 value, u64 size) {
  u8* end = begin + size;
  if (size >= 4 * kChunk) {
    u64 head = -u64(begin) % kChunk;
    memset(begin, value, head);
    for (begin += head; begin + kChunk <= end; begin += kChunk) {
      value ? map(begin, kChunk, MAP_FIXED, pattern_file(value))
            : map(begin, kChunk, MAP_FIXED | MAP_ANONYMOUS, -1);
    }
  }
  memset(begin, value, end - begin);
}

const Allocation* allocation_at(u64 address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  auto& [begin, allocation] = *--after;
  return address - begin < allocation.size ? &allocation : nullptr;
}

u8* states_of(u64 address, u64 size, const char* what) {
  const Allocation* allocation = allocation_at(address);
  if (!allocation) fail("out of bounds", kHost, "%s, at %#lx, is not in device memory", what, address);
  u64 offset = address - u64(allocation->data);
  if (size > allocation->size - offset) {
    fail("out of bounds", kHost, "%s covers %lu bytes from byte %lu of an allocation of %lu", what, size,
         offset, allocation->size);
  }
  return allocation->state + offset;
}

void require_written(const u8* states, u64 size, u64 offset, const char* what) {
  if (auto gap = static_cast<const u8*>(memchr(states, kUnwritten, size))) {
    fail("unwritten memory", kHost, "byte %lu of %s was never written", offset + (gap - states), what);
  }
}

EXPORT const Fault* emulator_allocate(u64 size, u64* address) {
  return reporting([&] {
    u8* data = map_sparse(2 * size);
    allocations[*address = u64(data)] = {data, data + size, size};
  });
}

EXPORT const Fault* emulator_free(u64 address) {
  return reporting([&] {
    auto entry = allocations.extract(address);
    if (!entry) fail("out of bounds", kHost, "%#lx is not the start of an allocation", address);
    munmap(entry.mapped().data, 2 * entry.mapped().size);
  });
}

EXPORT bool emulator_is_device_memory(u64 address) { return allocation_at(address); }

EXPORT const Fault* emulator_fill(u8* target, int value, u64 size) {
  return reporting([&] {
    fill_sparse(states_of(u64(target), size, "the target"), kWritten, size);
    fill_sparse(target, value, size);
  });
}

EXPORT const Fault* emulator_forget(u64 address, u64 size) {
  return reporting([&] { fill_sparse(states_of(address, size, "the range"), kUnwritten, size); });
}

EXPORT const Fault* emulator_upload(u8* target, const u8* source, u64 size) {
  return reporting([&] {
    memset(states_of(u64(target), size, "the target"), kWritten, size);
    memcpy(target, source, size);
  });
}

EXPORT const Fault* emulator_download(u8* target, const u8* source, u64 size, bool must_be_written) {
  return reporting([&] {
    const u8* states = states_of(u64(source), size, "the source");
    if (must_be_written) require_written(states, size, 0, "the source");
    memcpy(target, source, size);
  });
}

// Unwritten bytes may be copied on the device, as padding often is. They stay unwritten.
EXPORT const Fault* emulator_copy(u8* target, const u8* source, u64 size) {
  return reporting([&] {
    u8* target_states = states_of(u64(target), size, "the target");
    const u8* source_states = states_of(u64(source), size, "the source");
    if (target == source) return;
    if (target < source + size && source < target + size) {
      fail("overlap", kHost, "the source and the target of a copy of %lu bytes overlap", size);
    }
    memcpy(target_states, source_states, size);
    memcpy(target, source, size);
  });
}

}  // namespace emulator
