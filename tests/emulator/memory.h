// Global and shared memory, with a check of every access, and `cp.async`.
#pragma once
#include <cstring>

#include "state.h"

namespace {

// As on Hopper, a shared address holds its block's rank, and the first KiB is not the kernel's.
constexpr unsigned kRankShift = 24, kSharedStart = 1024;

struct Region {
  uint64_t start, bytes;
  bool is_writable, is_constant;  // no earlier kernel writes a constant one
};
std::vector<Region> regions;

char* checked_global(uint64_t address, uint64_t bytes, unsigned alignment, bool writes) {
  if (address & alignment - 1) fail("misaligned access to global memory", address);
  for (const Region& region : regions) {
    if (address < region.start || address + bytes > region.start + region.bytes) continue;
    if (writes && !region.is_writable) continue;
    if (cluster.predecessor_runs && !region.is_constant) fail("access before griddepcontrol.wait", address);
    return reinterpret_cast<char*>(address);
  }
  fail(writes ? "write outside the outputs" : "read outside the matrices", address);
}

struct Shared {
  Block* block;
  unsigned offset;

  char* data() const { return block->shared + offset; }
  // The asynchronous proxy, which TMA and wgmma use, need not see an ordinary store before a fence.
  void note_store() const { block->written_after[offset / kChunk] = block->proxy_fences; }
  bool is_fenced() const { return block->written_after[offset / kChunk] != block->proxy_fences; }
};

Shared checked_shared(Space space, unsigned address, unsigned bytes, unsigned alignment) {
  const unsigned rank = address >> kRankShift, offset = (address & (1 << kRankShift) - 1) - kSharedStart;
  if (space == Space::cluster ? rank >= cluster.size : rank != current->block->rank)
    fail("access to the shared memory of the wrong block", address);
  if (uint64_t{offset} + bytes > cluster.shared_bytes) fail("access outside shared memory", address);
  if (address & alignment - 1) fail("misaligned access to shared memory", address);
  if (!blocks[rank].running_threads) fail("access to the shared memory of a block that has ended", address);
  return {&blocks[rank], offset};
}

char* checked(Space space, uint64_t address, int bytes, bool writes) {
  if (space == Space::generic && address - reinterpret_cast<uint64_t>(blocks) < sizeof blocks)
    space = Space::shared, address = __cvta_generic_to_shared(reinterpret_cast<void*>(address));
  if (space == Space::generic || space == Space::global) return checked_global(address, bytes, bytes, writes);
  const Shared place = checked_shared(space, address, bytes, bytes);
  if (writes) place.note_store();
  return place.data();
}

void check_pointer(uint64_t address, int bytes, bool writes) {
  if (address - reinterpret_cast<uint64_t>(stacks) < kAllStackBytes) return;
  for (const Index3* index : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    if (address - reinterpret_cast<uint64_t>(index) < sizeof *index) return;
  checked(Space::generic, address, bytes, writes);
}

// Where a byte lies under a swizzle of so many bytes, which TMA and wgmma both apply to the address itself.
unsigned swizzled(unsigned address, unsigned swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & swizzle_bytes - kChunk) : address;
}

// Sixteen bytes that the asynchronous proxy may read at any time from an instruction's issue to its wait.
// They are poison unless they are the same at both ends.
struct LateRead {
  const char* source;
  char bytes[kChunk];

  explicit LateRead(Shared place) : source(place.data()) {
    place.is_fenced() ? memcpy(bytes, source, kChunk) : memset(bytes, kPoison, kChunk);
  }
  const char* finish() {
    if (memcmp(bytes, source, kChunk)) memset(bytes, kPoison, kChunk);
    return bytes;
  }
};

}  // namespace

extern "C" {

// Some block of the launch waited before it released the next, which then finds all earlier ones ended.
bool holds_successor;

void clear_regions() { regions.clear(), holds_successor = false; }
void add_region(uint64_t start, uint64_t bytes, bool is_writable, bool is_constant) {
  regions.push_back({start, bytes, is_writable, is_constant});
}

void* shared_memory() { return current->block->shared; }

unsigned __cvta_generic_to_shared(const void* pointer) {
  const Block& block = *current->block;
  return (block.rank << kRankShift) + kSharedStart + (static_cast<const char*>(pointer) - block.shared);
}

unsigned in_block(unsigned address, unsigned rank) {
  if (rank >= cluster.size) fail("a rank outside the cluster", rank);
  return address & (1 << kRankShift) - 1 | rank << kRankShift;
}

void spoil(void* registers, unsigned bytes) { memset(registers, kPoison, bytes); }

void load(Space space, uint64_t address, void* target, int bytes) {
  memcpy(target, checked(space, address, bytes, false), bytes);
}

void store(Space space, uint64_t address, const void* source, int bytes) {
  memcpy(checked(space, address, bytes, true), source, bytes);
}

void copy_async(unsigned target, uint64_t source, int bytes, int source_bytes) {
  char data[kChunk] = {};
  if (source % bytes) fail("misaligned access to global memory", source);
  if (source_bytes < 0 || source_bytes > bytes) fail("cp.async reads more than it copies", source_bytes);
  if (source_bytes) memcpy(data, checked_global(source, source_bytes, bytes, false), source_bytes);
  const Shared place = checked_shared(Space::shared, target, bytes, bytes);
  memset(place.data(), kPoison, bytes);
  current->copies.work.push_back([=] { memcpy(place.data(), data, bytes), place.note_store(); });
}

void commit_copies_group() { current->copies.commit(); }
void wait_for_copies(unsigned pending_groups) { current->copies.wait(pending_groups); }
void fence_async_proxy() { ++current->block->proxy_fences; }
void wait_for_predecessor() {
  if (cluster.predecessor_runs) pause_at(State::at_predecessor);
  holds_successor |= !cluster.has_released;
}
void release_successor() { cluster.has_released = true; }

// The compiler's sanitizers make a kernel call these at every access through a pointer, and on overflow.
#define CHECK_ACCESSES_OF(bytes)                                                                \
  void __asan_load##bytes##_noabort(uint64_t address) { check_pointer(address, bytes, false); } \
  void __asan_store##bytes##_noabort(uint64_t address) { check_pointer(address, bytes, true); }
CHECK_ACCESSES_OF(1);
CHECK_ACCESSES_OF(2);
CHECK_ACCESSES_OF(4);
CHECK_ACCESSES_OF(8);
CHECK_ACCESSES_OF(16);
void __asan_loadN_noabort(uint64_t address, size_t) { check_pointer(address, 1, false); }
void __asan_storeN_noabort(uint64_t address, size_t) { check_pointer(address, 1, true); }
void __ubsan_handle_add_overflow() { fail("a sum overflowed"); }
void __ubsan_handle_sub_overflow() { fail("a difference overflowed"); }
void __ubsan_handle_mul_overflow() { fail("a product overflowed"); }
void __ubsan_handle_divrem_overflow() { fail("a quotient overflowed, or its divisor is zero"); }
void __ubsan_handle_negate_overflow() { fail("a negation overflowed"); }
}
