// Runs one cluster of a CUDA kernel on the host, with a fiber for each thread.
//
// It is as unforgiving as the PTX ISA allows. A warp runs alone until it has to wait, and a lane until it
// meets an instruction of the whole warp. Asynchronous work spoils its target at once, and is done only when
// it is waited for. The layouts are written from the ISA, not from the tuner's tables.
#include <sys/mman.h>
#include <ucontext.h>

#include "bulk.h"
#include "wgmma.h"

// `driver.py` fills this in.
struct Launch {
  void (*entry)(const uint64_t*);
  const uint64_t* arguments;
  Index3 grid, block;
  unsigned cluster, shared_bytes, is_dependent;
};

namespace {

constexpr unsigned kRegisterFile = 64 << 10;

const Launch* launch;
jmp_buf* fiber_starts[kMaxBlocks * kMaxThreads];

// A fiber is made once, since that takes calls of the system, and then starts again for each cluster.
void fiber_main() {
  jmp_buf start;
  fiber_starts[current - threads.data()] = &start;
  _setjmp(start);
  launch->entry(launch->arguments);
  pause_at(State::done);
}

[[noreturn]] void start_fiber(size_t number) {
  if (fiber_starts[number]) _longjmp(*fiber_starts[number], 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks + number * kStackBytes;
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
  __builtin_unreachable();
}

void check_ended(const Block& block) {
  for (const Mbarrier& barrier : block.mbarriers)
    if (!barrier.in_flight.empty()) fail("a block ended before a copy to it was waited for", barrier.address);
  const size_t count = warps.size() / cluster.size;
  const Warp* own = &warps[block.rank * count];
  unsigned registers = 0;
  for (size_t number = 0; number < count; ++number) {
    const Warp &warp = own[number], &leader = own[number - number % kWarpgroupWarps];
    const bool is_whole = number - number % kWarpgroupWarps + kWarpgroupWarps <= count;
    if (warp.products.is_busy()) fail("a warp ended before its wgmma", number);
    if (warp.products_digest != leader.products_digest || warp.register_limit != leader.register_limit ||
        !is_whole && (warp.products_digest || warp.register_limit))
      fail("the warps of a warpgroup disagree on wgmma or setmaxnreg", number);
    for (int lane = 0; lane < kLanes; ++lane)
      if (warp.lanes[lane].stores.is_busy())
        fail("a block ended before a store from it was waited for", number);
    registers += warp.register_limit * kLanes;
  }
  if (registers > kRegisterFile) fail("setmaxnreg waits for more registers than there are", registers);
}

void end(Thread& thread) {
  --cluster.running_threads;
  cluster.arrived -= thread.cluster_arrivals > cluster.phase;
  complete_cluster_barrier();
  if (!--thread.block->running_threads) check_ended(*thread.block);
}

void select(Thread& thread) { current = &thread, threadIdx = thread.index, blockIdx = thread.block->index; }

[[gnu::noinline]] void resume(Thread& thread) {
  select(thread);
  if (_setjmp(scheduler)) return;
  if (thread.context) _longjmp(*thread.context, 1);
  start_fiber(&thread - threads.data());
}

bool can_run(Thread& thread) {
  if (thread.state == State::at_barrier) return *thread.phase != thread.awaited_phase;
  if (thread.state == State::at_mbarrier)
    return select(thread), has_ended(*thread.mbarrier, thread.awaited_phase);
  if (thread.state == State::at_predecessor) return !cluster.predecessor_runs;
  return thread.state == State::ready;
}

// Runs a warp as far as it can go, and says whether it moved.
bool run_warp(Thread* lanes) {
  for (bool moved = false;;) {
    int joined = 0, ended = 0;
    bool ran = false;
    for (Thread* lane = lanes; lane < lanes + kLanes; ++lane) {
      if (can_run(*lane)) {
        resume(*lane), ran = true;
        if (lane->state == State::done) end(*lane);
      }
      joined += lane->state == State::at_warp, ended += lane->state == State::done;
    }
    moved |= ran;
    if (!joined || joined + ended < kLanes) {
      if (ran) continue;
      return moved;
    }
    select(*lanes);
    for (Thread* lane = lanes; lane < lanes + kLanes; ++lane) {
      if (ended || lane->operation != lanes->operation) fail("the warp diverged");
      lane->state = State::ready;
    }
    lanes->operation(lanes);
  }
}

// Says what the first waiting thread of each warp waits for.
[[noreturn]] void report_deadlock() {
  char *at = message, *end = message + sizeof message - 200;
  at += sprintf(at, "deadlock in the cluster of block (%u, %u, %u)", blocks->index.x, blocks->index.y,
                blocks->index.z);
  for (size_t number = 0; number < warps.size() && at < end; ++number) {
    const Thread *lanes = warps[number].lanes,
                 *lane = std::find_if(lanes, lanes + kLanes, [](const Thread& each) {
                   return each.state == State::at_barrier || each.state == State::at_mbarrier;
                 });
    if (lane == lanes + kLanes) continue;
    at += sprintf(at, "\n  rank %u, warp %zu: ", lane->block->rank, number % (warps.size() / cluster.size));
    if (lane->state == State::at_mbarrier)
      at += sprintf(at, "parity %u of the mbarrier at %#x, which lacks %d arrivals and %d bytes",
                    lane->awaited_phase, lane->mbarrier->address, lane->mbarrier->pending,
                    lane->mbarrier->bytes);
    else if (lane->phase == &cluster.phase)
      at += sprintf(at, "the cluster's barrier");
    else
      at += sprintf(at, "named barrier %td",
                    reinterpret_cast<const NamedBarrier*>(lane->phase) - lane->block->named);
  }
  _longjmp(abort_cluster, 1);
}

void* reserve(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void set_up(Index3 first, bool is_reversed) {
  if (!stacks) {
    stacks = static_cast<char*>(reserve(kAllStackBytes));
    accumulators = static_cast<Accumulator*>(reserve(2 * kAllStackBytes));
  }
  gridDim = launch->grid, blockDim = launch->block;
  const unsigned block_threads = blockDim.x * blockDim.y * blockDim.z,
                 count = block_threads * launch->cluster;
  cluster = {launch->cluster, launch->shared_bytes, count, 0, 0, is_reversed, launch->is_dependent != 0};
  for (unsigned rank = 0; rank < cluster.size; ++rank) {
    Block& block = blocks[rank];
    block.index = {first.x + rank, first.y, first.z}, block.rank = rank,
    block.running_threads = block_threads;
    block.mbarriers.clear(), ++block.proxy_fences;
    memset(block.named, 0, sizeof block.named);
    memset(block.shared, kPoison, cluster.shared_bytes);
  }
  threads.clear(), threads.resize(count), warps.clear(), warps.resize(count / kLanes);
  for (unsigned number = 0; number < count; ++number) {
    Thread& thread = threads[number];
    const unsigned own = number % block_threads;
    thread.block = &blocks[number / block_threads], thread.warp = &warps[number / kLanes];
    thread.index = {own % blockDim.x, own / blockDim.x % blockDim.y, own / (blockDim.x * blockDim.y)};
    thread.warp->lanes = &thread - number % kLanes;
  }
}

void run_to_end() {
  while (cluster.running_threads) {
    bool moved = false;
    for (size_t turn = 0; turn < warps.size(); ++turn)
      moved |= run_warp(warps[cluster.is_reversed ? warps.size() - 1 - turn : turn].lanes);
    if (moved) continue;
    for (Thread& thread : threads)
      if (thread.state == State::yielding) thread.state = State::ready, moved = true;
    if (moved) continue;
    // The kernel before ends as late as it can, so that whatever does not wait for it is seen.
    const auto waits = [](const Thread& each) { return each.state == State::at_predecessor; };
    if (std::none_of(threads.begin(), threads.end(), waits)) report_deadlock();
    cluster.predecessor_runs = false;
  }
}

}  // namespace

// Gives null, or what went wrong. `is_reversed` is the order of the warps, and of the copies that land.
extern "C" const char* run_cluster(const Launch* given, const Index3* first_block, bool is_reversed) {
  launch = given;
  set_up(*first_block, is_reversed);
  if (!_setjmp(abort_cluster)) return run_to_end(), nullptr;
  madvise(accumulators, 2 * kAllStackBytes, MADV_DONTNEED);  // none is in flight any more
  return message;
}
