// The gate's own kernels: test data, the reference product and the comparisons.
// They share no code with the candidates, and do not pass through TVM.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef long long i64;
typedef unsigned long long u64;

enum Type : i64 { kFloat16, kBfloat16, kFloat32, kInt8, kInt32 };

#define FOR_EACH(index, count) \
  for (i64 index = blockIdx.x * (i64)blockDim.x + threadIdx.x; index < (count); index += (i64)gridDim.x * blockDim.x)

__device__ double load(const void* data, i64 index, Type type) {
  switch (type) {
    case kFloat16: return __half2float(((const __half*)data)[index]);
    case kBfloat16: return __bfloat162float(((const __nv_bfloat16*)data)[index]);
    case kFloat32: return ((const float*)data)[index];
    case kInt8: return ((const signed char*)data)[index];
    default: return ((const int*)data)[index];
  }
}

// To an output type: to nearest, or wrapping as the tensor cores' integer sums do.
__device__ double rounded(double value, Type type) {
  switch (type) {
    case kFloat16: return __half2float(__double2half(value));
    case kBfloat16: return __bfloat162float(__double2bfloat16(value));
    case kFloat32: return (float)value;
    default: return (int)(i64)value;
  }
}

// To an input type.
__device__ void store(void* data, i64 index, Type type, float value) {
  switch (type) {
    case kFloat16: ((__half*)data)[index] = __float2half(value); break;
    case kBfloat16: ((__nv_bfloat16*)data)[index] = __float2bfloat16(value); break;
    default: ((signed char*)data)[index] = (signed char)value;
  }
}

// The output function of SplitMix64.
__device__ u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

// Two numbers in (0, 1).
__device__ float2 uniforms(i64 seed, i64 index) {
  u64 bits = mix(mix(seed) + (index + 1) * 0x9E3779B97F4A7C15ull);
  return make_float2(((bits >> 41) + 0.5f) * 0x1p-23f, ((bits & 0x7FFFFF) + 0.5f) * 0x1p-23f);
}

extern "C" __global__ void fill_integers(void* data, i64 count, Type type, i64 seed, i64 low, i64 high,
                                         double density) {
  FOR_EACH(index, count) {
    float2 random = uniforms(seed, index);
    store(data, index, type, random.x < density ? low + floor((double)random.y * (high - low + 1)) : 0);
  }
}

extern "C" __global__ void fill_normal(void* data, i64 count, Type type, i64 seed, double scale, i64 positive) {
  FOR_EACH(index, count) {
    float2 random = uniforms(seed, index);
    float value = sqrtf(-2 * logf(random.x)) * cospif(2 * random.y);
    store(data, index, type, scale * (positive ? fabsf(value) : value));
  }
}

// c = a · b in float64. A block of 256 threads sums a square of 64 × 64; b's strides give its layout.
extern "C" __global__ void reference(const void* a, const void* b, double* c, Type type, i64 m, i64 n, i64 k,
                                     i64 b_k_stride, i64 b_n_stride) {
  constexpr int kSide = 64, kDepth = 16;
  __shared__ double a_part[kDepth][kSide + 1], b_part[kDepth][kSide + 1];
  i64 across = (n + kSide - 1) / kSide, top = blockIdx.x / across * kSide, left = blockIdx.x % across * kSide;
  int y = threadIdx.x / 16, x = threadIdx.x % 16;
  double sums[4][4] = {};
  for (i64 first = 0; first < k; first += kDepth) {
    for (int line = y; line < kSide; line += 16) {
      i64 row = top + line, column = left + line, depth = first + x;
      a_part[x][line] = row < m && depth < k ? load(a, row * k + depth, type) : 0;
      b_part[x][line] = column < n && depth < k ? load(b, depth * b_k_stride + column * b_n_stride, type) : 0;
    }
    __syncthreads();
    for (int depth = 0; depth < kDepth; ++depth)
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sums[i][j] += a_part[depth][y + 16 * i] * b_part[depth][x + 16 * j];
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) {
      i64 row = top + y + 16 * i, column = left + x + 16 * j;
      if (row < m && column < n) c[row * n + column] = sums[i][j];
    }
}

// tally[0] counts the elements that miss, and tally[1] is the complement of the first one's index.
// With no tolerance, an element must equal the reference rounded once. NaN always misses.
extern "C" __global__ void compare(u64* tally, const void* result, const double* expected, i64 count, Type type,
                                   double relative, double absolute) {
  u64 misses = 0, first = 0;
  FOR_EACH(index, count) {
    double wanted = expected[index];
    if (relative == 0 && absolute == 0) wanted = rounded(wanted, type);
    if (!(fabs(load(result, index, type) - wanted) <= relative * fabs(wanted) + absolute) && !misses++) first = index;
  }
  if (misses) {
    atomicAdd(tally, misses);
    atomicMax(tally + 1, ~first);
  }
}

extern "C" __global__ void count_other_bytes(u64* tally, const unsigned char* data, i64 count, i64 value) {
  FOR_EACH(index, count) if (data[index] != value) atomicAdd(tally, 1);
}

extern "C" __global__ void checksum(u64* tally, const u64* words, i64 count) {
  u64 sum = 0;
  FOR_EACH(index, count) sum += mix(words[index] + index * 0x9E3779B97F4A7C15ull);
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(tally, sum);
}
