// A linear layer at several M, through an exported bundle, with each result checked on the host.
//
//   tune-gemm 1024x1024 --m 1..512 --dtype bfloat16 --b-layout nk --epilogue bias --db linear.db
//   tuner export linear.db -o bundle
//   c++ -O2 examples/linear.cc -Ibundle -I/usr/local/cuda/include -Lbundle -Wl,-rpath,$PWD/bundle -ltuner_gemm -lcuda
//
// It uses the driver's API for memory and the stream. The runtime's pointers and streams do as well.

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "tuner_gemm.h"

namespace {

constexpr const char* kWorkload = "--dtype bfloat16 --b-layout nk --epilogue bias";
constexpr int64_t kN = 1024, kK = 1024, kMaxM = 300;
constexpr int64_t kSizes[] = {1, 16, 77, kMaxM};

void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  std::fprintf(stderr, "the driver returned error %d\n", result);
  std::exit(2);
}

// A program with a GEMM of its own would call that on TUNER_MISS, since nothing has been launched.
void check(TunerStatus status) {
  if (status == TUNER_DONE) return;
  std::fprintf(stderr, "%s: %s\n", status == TUNER_MISS ? "miss" : "error", tuner_gemm_message());
  std::exit(2);
}

void* allocate(size_t bytes) {
  CUdeviceptr address = 0;
  if (bytes) check(cuMemAlloc(&address, bytes));
  return reinterpret_cast<void*>(address);
}

// Exact for the small whole numbers here.
uint16_t to_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits >> 16;
}

struct Input {
  std::vector<int8_t> values;
  void* data;

  Input(size_t count, std::mt19937& random) : values(count), data(allocate(2 * count)) {
    std::vector<uint16_t> stored(count);
    for (size_t i = 0; i < count; ++i) stored[i] = to_bfloat16(values[i] = static_cast<int>(random() % 3) - 1);
    check(cuMemcpyHtoD(reinterpret_cast<CUdeviceptr>(data), stored.data(), 2 * count));
  }
};

// Loads every kernel ahead of its first call, and returns the most workspace that any needs.
size_t prepare() {
  size_t bytes = 0;
  for (int64_t m = 1; m <= kMaxM; ++m) {
    TunerCall call = tuner_call(kWorkload, m, kN, kK, nullptr, nullptr, nullptr, nullptr);
    TunerChoice choice;
    check(tuner_gemm_prepare(&call, &choice));
    bytes = std::max(bytes, choice.workspace_bytes);
  }
  return bytes;
}

int64_t count_wrong(int64_t m, const Input& x, const Input& weight, const Input& bias, void* y) {
  std::vector<uint16_t> found(m * kN);
  check(cuMemcpyDtoH(found.data(), reinterpret_cast<CUdeviceptr>(y), 2 * found.size()));
  int64_t wrong = 0;
  for (int64_t row = 0; row < m; ++row)
    for (int64_t column = 0; column < kN; ++column) {
      int sum = bias.values[column];
      for (int64_t k = 0; k < kK; ++k) sum += x.values[row * kK + k] * weight.values[column * kK + k];
      wrong += found[row * kN + column] != to_bfloat16(sum);
    }
  return wrong;
}

}  // namespace

int main() {
  CUdevice device;
  CUcontext context;
  CUstream stream;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxPushCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_DEFAULT));

  std::mt19937 random;
  Input weight(kN * kK, random), bias(kN, random);
  size_t workspace_bytes = prepare();
  void* workspace = allocate(workspace_bytes);
  void* y = allocate(2 * kMaxM * kN);

  bool all_right = true;
  for (int64_t m : kSizes) {
    Input x(m * kK, random);
    TunerCall call = tuner_call(kWorkload, m, kN, kK, x.data, weight.data, y, stream);
    TunerOperand operand = tuner_tensor("bias", bias.data);
    call.operands = &operand, call.operand_count = 1;
    call.workspace = workspace, call.workspace_bytes = workspace_bytes;
    check(tuner_gemm_run(&call));

    check(cuStreamSynchronize(stream));
    int64_t wrong = count_wrong(m, x, weight, bias, y);
    std::printf("M = %lld: %s\n", static_cast<long long>(m), wrong ? "WRONG" : "right");
    all_right &= !wrong;
  }
  return all_right ? 0 : 1;
}
