// The running cluster, and how a thread stops: to wait, to meet its warp, or with a fault.
#pragma once
#include <setjmp.h>

#include <cstdio>
#include <deque>
#include <functional>
#include <vector>

#include "device.h"

extern "C" {
Index3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace {

constexpr int kLanes = 32, kWarpgroupWarps = 4, kMaxBlocks = 8, kMaxThreads = 1024, kNamedBarriers = 16;
constexpr int kPoison = 0xFF;  // a NaN in every type of float
constexpr unsigned kChunk = 16, kMaxSharedBytes = 227 << 10;
constexpr size_t kStackBytes = (256 << 10) + 4160;  // uneven, so that the stacks share no lines of the cache
constexpr size_t kAllStackBytes = kStackBytes * kMaxBlocks * kMaxThreads;

// Asynchronous work in the order of its issue. It is done only once its group is waited for.
struct Queue {
  std::vector<std::function<void()>> work;
  std::vector<size_t> group_ends;
  size_t done = 0;

  void commit() { group_ends.push_back(work.size()); }
  bool is_busy() const { return done < work.size(); }
  void finish(size_t end) {
    for (; done < end; ++done) work[done](), work[done] = nullptr;
  }
  void wait(size_t pending_groups) {
    if (group_ends.size() > pending_groups) finish(group_ends.end()[-1 - pending_groups]);
  }
};

struct Mbarrier {
  unsigned address, phase;
  int expected, pending, bytes;
  std::deque<std::function<void()>> in_flight;  // each counts on the barrier as it lands
};

struct NamedBarrier {
  unsigned phase, expected, arrived;
};

struct Block {
  Index3 index;
  unsigned rank, running_threads;
  NamedBarrier named[kNamedBarriers];
  std::deque<Mbarrier> mbarriers;
  unsigned proxy_fences;
  unsigned written_after[kMaxSharedBytes / kChunk];  // so many proxy fences, by an ordinary store
  alignas(1024) char shared[kMaxSharedBytes];
};

enum class State { ready, at_warp, at_barrier, at_mbarrier, at_predecessor, yielding, done };
struct Thread;
using WarpOperation = void (*)(Thread* lanes);

struct Warp {
  Thread* lanes;
  Queue products;
  bool is_fenced;
  uint64_t products_digest;
  unsigned register_limit;
};

struct Thread {
  Block* block;
  Warp* warp;
  Index3 index;
  State state;
  jmp_buf* context;
  WarpOperation operation;
  void* request;           // this lane's operands, in a form that the operation knows
  const unsigned* phase;   // of the barrier that it waits at
  Mbarrier* mbarrier;      // or the mbarrier
  unsigned awaited_phase;  // which has to end
  unsigned cluster_arrivals, cluster_waits;
  Queue copies, stores;

  template <class T>
  T& operands() const {
    return *static_cast<T*>(request);
  }
};

struct Cluster {
  unsigned size, shared_bytes, running_threads, phase, arrived;
  bool is_reversed, predecessor_runs, has_released;
} cluster;

Block blocks[kMaxBlocks];
std::vector<Thread> threads;
std::vector<Warp> warps;
Thread* current;
char* stacks;
jmp_buf scheduler, abort_cluster;
char message[2000];

[[noreturn]] void fail(const char* what, uint64_t value = 0) {
  snprintf(message, sizeof message, "%s (%#lx), in thread (%u, %u) of block (%u, %u, %u)", what, value,
           threadIdx.x, threadIdx.y, blockIdx.x, blockIdx.y, blockIdx.z);
  _longjmp(abort_cluster, 1);
}

void pause_at(State state) {
  jmp_buf context;
  current->state = state, current->context = &context;
  if (!_setjmp(context)) _longjmp(scheduler, 1);
}

// The operation runs once for the warp, when all its lanes have come to it.
void join_warp(WarpOperation operation, void* request = nullptr) {
  current->operation = operation, current->request = request;
  pause_at(State::at_warp);
}

int lane_number() { return current - current->warp->lanes; }

}  // namespace
