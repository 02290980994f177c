// What verification's CUDA needs in order to run on the host. A kernel without barriers runs as one thread.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

static struct { unsigned x; } threadIdx{0}, blockIdx{0}, blockDim{1}, gridDim{1};
struct float2 { float x, y; };

template <class To, class From>
static To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
static auto __uint_as_float = same_bits<float, unsigned>;
static auto __float_as_uint = same_bits<unsigned, float>;
static auto __longlong_as_double = same_bits<double, long long>;
static auto __double_as_longlong = same_bits<long long, double>;

static float __double2float_ru(double x) { return (float)x < x ? nextafterf(x, INFINITY) : (float)x; }
static float __double2float_rd(double x) { return -__double2float_ru(-x); }
static float2 make_float2(float x, float y) { return {x, y}; }
static float cospif(float x) { return cos(M_PI * x); }
static void atomicAdd(unsigned long long* total, unsigned long long x) { *total += x; }
static void atomicMax(unsigned long long* most, unsigned long long x) { *most = x > *most ? x : *most; }
static int __shfl_xor_sync(unsigned, unsigned long long, int) { return 0; }

// A block's threads take turns from barrier to barrier. GCC's own jumps make no system call.
constexpr int kThreads = 256;
static void *scheduler[5], *paused[kThreads][5];
static bool finished;
static void (*running)(const void*);
static const void* parameter;

__attribute__((noipa)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) static void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}
static void __syncthreads() { switch_to(paused[threadIdx.x], scheduler); }

// PTX's mma of 16 × 8 × 4. A warp's last lane does it for all, which holds if none reads a sum before a barrier.
static void mma(double (&sums)[4], double upper, double lower, double b) {
  constexpr unsigned kMostBetweenBarriers = 32;
  static struct { double *sums, a[2], b; } given[kMostBetweenBarriers][32];
  static unsigned calls[32];
  unsigned lane = threadIdx.x % 32;
  auto& lanes = given[calls[lane]++ % kMostBetweenBarriers];
  lanes[lane] = {sums, {upper, lower}, b};
  if (lane < 31) return;
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < 8; ++column) {
      double& sum = lanes[row % 8 * 4 + column / 2].sums[row / 8 * 2 + column % 2];
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) sum += lanes[row % 8 * 4 + k].a[row / 8] * lanes[column * 4 + k].b;
    }
}

static void thread_body() {
  for (;;) {
    __syncthreads();
    running(parameter);
    finished = true;
  }
}

__attribute__((noipa)) static void start_thread() {
  static char stacks[kThreads][1 << 16];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&context, thread_body, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

extern "C" void run_blocks(void (*kernel)(const void*), unsigned blocks, const void* job) {
  if (!running)
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) start_thread();
  running = kernel, parameter = job;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (finished = false; !finished;)
      for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) switch_to(scheduler, paused[threadIdx.x]);
  threadIdx.x = blockIdx.x = 0;
}
