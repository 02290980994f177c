// The tables that `native.py` writes for a model, and the function in `dispatch.cc` that runs them.

#include <cstdint>

namespace tuner_relax {

constexpr int kMaxDevices = 64;

// A variable of a plan: constant + per_row × M, plus the address of a tensor unless that is -1.
struct Variable {
  int64_t constant, per_row, tensor;
};

struct Kernel {
  const char* cubin;
  const int64_t* plan;
  int64_t plan_words;
  const char* entries;
  const char* const* needs;  // of each guard
  const Variable* variables;
  int variable_count;
  int capability;  // 90 for sm_90a
  // For each device, once it is loaded there.
  void* loaded[kMaxDevices];
  int multiprocessors[kMaxDevices];
};

// Up to last_m, the first kernel whose guards take the call serves it. A null ends them.
struct Turns {
  int64_t last_m;
  Kernel* const* kernels;
};

// `arguments` are a packed call's: A, B, the output and then the extras. Returns as a packed function does.
__attribute__((visibility("hidden"))) int run(const char* workload, int64_t outputs_per_row, const Turns* turns,
                                              const void* arguments);

}  // namespace tuner_relax
