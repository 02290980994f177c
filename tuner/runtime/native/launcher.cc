// Runs a launch plan: evaluates its expressions for a call, encodes its tensor maps and launches its kernels.
// Measuring and serving both come through here. The driver is opened at run time, so building needs only cuda.h.
// `encoding.py` describes the words that a plan arrives as.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr size_t kMaxArguments = 96;
constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxRank = 5;

// ---- The driver

#define TUNER_DRIVER_FUNCTIONS(X)                                                                             \
  X(cuInit) X(cuGetErrorName) X(cuDeviceGet) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent)                   \
  X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction)         \
  X(cuFuncSetAttribute) X(cuTensorMapEncodeTiled) X(cuLaunchKernelEx) X(cuMemAllocAsync) X(cuMemFreeAsync)  \
  X(cuThreadExchangeStreamCaptureMode)

// Two steps, so that cuda.h's macros first turn a name into its versioned symbol.
#define TUNER_QUOTE(name) #name
#define TUNER_SYMBOL(name) TUNER_QUOTE(name)

struct Driver {
#define TUNER_DECLARE(name) decltype(&::name) name;
  TUNER_DRIVER_FUNCTIONS(TUNER_DECLARE)

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw std::runtime_error(std::string("cannot open the NVIDIA driver: ") + dlerror());
#define TUNER_RESOLVE(name)                                                    \
  name = reinterpret_cast<decltype(name)>(dlsym(library, TUNER_SYMBOL(name))); \
  if (!name) throw std::runtime_error("the NVIDIA driver is too old: it lacks " #name);
    TUNER_DRIVER_FUNCTIONS(TUNER_RESOLVE)
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  driver().cuGetErrorName(result, &name);
  throw std::runtime_error(std::string(name ? name : "an unknown CUDA error") + " while " + doing);
}

// Makes a context current, and leaves the calling thread as it found it.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) {
    CUcontext current = nullptr;
    check(driver().cuCtxGetCurrent(&current), "reading the current context");
    pushed_ = current != context;
    if (pushed_) check(driver().cuCtxPushCurrent(context), "entering the device's context");
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped;
    if (pushed_) driver().cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
};

// While any thread captures a graph, the driver refuses calls that might be unsafe, and ends that capture.
// Loading a cubin and allocating in stream order leave nothing out of a graph, so they lift that check.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// ---- The plan

class Reader {
 public:
  Reader(const int64_t* words, size_t count) : next_(words), end_(words + count) {}

  int64_t word() {
    if (next_ == end_) throw std::runtime_error("the launch plan ends early");
    return *next_++;
  }

  template <class Item>
  std::vector<Item> list() {
    std::vector<Item> items;
    for (int64_t left = word(); left > 0; --left) items.emplace_back(*this);
    return items;
  }

 private:
  const int64_t* next_;
  const int64_t* end_;
};

enum Operation : int64_t { kConstant, kVariable, kAdd, kSubtract, kMultiply, kDivide, kModulo, kMin, kEqual, kAtMost };

struct Token {
  int64_t operation, value;
  explicit Token(Reader& reader) : operation(reader.word()), value(reader.word()) {}
};

int64_t apply(int64_t operation, int64_t left, int64_t right) {
  if ((operation == kDivide || operation == kModulo) && (left < 0 || right <= 0))
    throw std::runtime_error("the launch plan divides a negative number, or by one that is not positive");
  switch (operation) {
    case kAdd: return left + right;
    case kSubtract: return left - right;
    case kMultiply: return left * right;
    case kDivide: return left / right;
    case kModulo: return left % right;
    case kMin: return std::min(left, right);
    case kEqual: return left == right;
    case kAtMost: return left <= right;
  }
  throw std::runtime_error("the launch plan has an unknown operator");
}

class Expression {
 public:
  explicit Expression(Reader& reader) : tokens_(reader.list<Token>()) {
    size_t depth = 0;
    for (const Token& token : tokens_) {
      depth += token.operation <= kVariable ? 1 : -1;
      if (depth < 1 || depth > kMaxDepth) throw std::runtime_error("the launch plan has a malformed expression");
    }
  }

  int64_t operator()(const int64_t* variables) const {
    int64_t stack[kMaxDepth];
    size_t depth = 0;
    stack[0] = 0;
    for (const Token& token : tokens_) {
      if (token.operation <= kVariable) {
        stack[depth++] = token.operation == kConstant ? token.value : variables[token.value];
      } else {
        --depth;
        stack[depth - 1] = apply(token.operation, stack[depth - 1], stack[depth]);
      }
    }
    return stack[0];
  }

 private:
  std::vector<Token> tokens_;
};

union Parameter {
  int32_t narrow;
  int64_t wide;
  CUtensorMap map;
};

enum ArgumentKind : int64_t { kInt32, kInt64, kTensorMap, kTf32TensorMap };

struct Argument {
  int64_t kind;
  std::vector<Expression> fields;

  explicit Argument(Reader& reader) : kind(reader.word()), fields(reader.list<Expression>()) {
    bool sound = kind >= kTensorMap ? fields.size() == 3 * rank() + 3 && rank() >= 1 && rank() <= kMaxRank
                                    : fields.size() == 1;
    if (!sound) throw std::runtime_error("the launch plan has a malformed argument");
  }

  void fill(const int64_t* variables, Parameter& parameter) const {
    if (kind >= kTensorMap) return encode(variables, parameter.map);
    int64_t value = fields[0](variables);
    if (kind == kInt64) {
      parameter.wide = value;
    } else if (value == static_cast<int32_t>(value)) {
      parameter.narrow = static_cast<int32_t>(value);
    } else {
      throw std::runtime_error("a kernel argument does not fit in 32 bits");
    }
  }

 private:
  size_t rank() const { return fields.size() / 3 - 1; }

  void encode(const int64_t* variables, CUtensorMap& map) const {
    auto field = fields.begin();
    auto next = [&] { return (*field++)(variables); };
    void* address = reinterpret_cast<void*>(next());
    int64_t element_bytes = next(), swizzle_bytes = next(), promotion_bytes = next();
    cuuint64_t sizes[kMaxRank], strides[kMaxRank];
    cuuint32_t box[kMaxRank], steps[kMaxRank] = {1, 1, 1, 1, 1};
    std::generate_n(sizes, rank(), next);
    std::generate_n(strides, rank() - 1, next);
    std::generate_n(box, rank(), next);
    // The copy engine moves bits and fills with zeros, so only an element's size matters, unless it is to round.
    CUtensorMapDataType type = kind == kTf32TensorMap ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                               : element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                               : element_bytes == 2   ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                      : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                 : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                 : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
    CUtensorMapL2promotion promotion = promotion_bytes == 256   ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                       : promotion_bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                       : promotion_bytes == 64  ? CU_TENSOR_MAP_L2_PROMOTION_L2_64B
                                                                : CU_TENSOR_MAP_L2_PROMOTION_NONE;
    check(driver().cuTensorMapEncodeTiled(&map, type, rank(), address, sizes, strides, box, steps,
                                          CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encoding a tensor map");
  }
};

struct Step {
  Expression grid_x, grid_y, grid_z;
  unsigned block_x, block_y, block_z, shared_bytes, cluster, dependent;
  std::vector<Argument> arguments;
  CUfunction function = nullptr;

  explicit Step(Reader& reader)
      : grid_x(reader), grid_y(reader), grid_z(reader),
        block_x(reader.word()), block_y(reader.word()), block_z(reader.word()),
        shared_bytes(reader.word()), cluster(reader.word()), dependent(reader.word()),
        arguments(reader.list<Argument>()) {
    if (arguments.size() > kMaxArguments) throw std::runtime_error("a kernel has too many arguments");
  }

  void launch(const int64_t* variables, CUstream stream) const {
    Parameter parameters[kMaxArguments];
    void* addresses[kMaxArguments];
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments[i].fill(variables, parameters[i]);
      addresses[i] = &parameters[i];
    }
    auto blocks = [&](const Expression& extent) {
      int64_t count = extent(variables);
      if (count < 1 || count > INT32_MAX) throw std::runtime_error("the grid is empty or too large");
      return static_cast<unsigned>(count);
    };
    CUlaunchAttribute attributes[2] = {};
    unsigned used = 0;
    if (cluster > 1) {
      attributes[used].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[used++].value.clusterDim = {cluster, 1, 1};
    }
    if (dependent) {
      attributes[used].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[used++].value.programmaticStreamSerializationAllowed = 1;
    }
    CUlaunchConfig config = {blocks(grid_x), blocks(grid_y), blocks(grid_z), block_x,    block_y,
                             block_z,        shared_bytes,   stream,         attributes, used};
    check(driver().cuLaunchKernelEx(&config, function, addresses, nullptr), "launching the kernel");
  }
};

struct Kernel {
  std::vector<Expression> guards;
  Expression workspace_bytes;
  std::vector<Step> steps;
  CUcontext context = nullptr;
  CUmodule module = nullptr;

  explicit Kernel(Reader& reader)
      : guards(reader.list<Expression>()), workspace_bytes(reader), steps(reader.list<Step>()) {}

  void load(int ordinal, const void* cubin, const char* entries) {
    CUdevice device;
    check(driver().cuInit(0), "starting the driver");
    check(driver().cuDeviceGet(&device, ordinal), "finding the device");
    check(driver().cuDevicePrimaryCtxRetain(&context, device), "opening the device");
    ContextScope scope(context);
    RelaxedCapture relaxed;
    check(driver().cuModuleLoadData(&module, cubin), "loading the cubin");
    for (Step& step : steps) {
      check(driver().cuModuleGetFunction(&step.function, module, entries), "finding the kernel in its cubin");
      check(driver().cuFuncSetAttribute(step.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        step.shared_bytes),
            "reserving shared memory");
      entries += std::strlen(entries) + 1;
    }
  }

  // The number, from 1, of the first guard that refuses the call; 0 if none does.
  int64_t refusal(const int64_t* variables) const {
    for (size_t i = 0; i < guards.size(); ++i)
      if (!guards[i](variables)) return i + 1;
    return 0;
  }
};

// Workspace from the driver's stream-ordered pool, for callers that bring none. It belongs to one call.
class PooledWorkspace {
 public:
  PooledWorkspace(int64_t bytes, CUstream stream) : stream_(stream) {
    if (bytes <= 0) return;
    RelaxedCapture relaxed;
    check(driver().cuMemAllocAsync(&address, bytes, stream), "allocating the workspace");
  }
  PooledWorkspace(const PooledWorkspace&) = delete;
  ~PooledWorkspace() {
    if (!address) return;
    RelaxedCapture relaxed;
    driver().cuMemFreeAsync(address, stream_);
  }

  CUdeviceptr address = 0;

 private:
  CUstream stream_;
};

thread_local std::string last_error;

template <class Body>
int64_t reporting_errors(Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    last_error = error.what();
    return -1;
  }
}

}  // namespace

// A function that fails returns -1, and `tuner_error` then gives the cause to the same thread.
#define TUNER_EXPORT extern "C" __attribute__((visibility("default")))

TUNER_EXPORT const char* tuner_error() { return last_error.c_str(); }

// `entries` holds each step's symbol, one after the other and each with its terminator.
TUNER_EXPORT int64_t tuner_load(int device, const void* cubin, const int64_t* plan, size_t words,
                                const char* entries, void** loaded) {
  return reporting_errors([&] {
    Reader reader(plan, words);
    auto kernel = std::make_unique<Kernel>(reader);
    kernel->load(device, cubin, entries);
    *loaded = kernel.release();
    return 0;
  });
}

// No launch of the kernel may be pending, and no graph may hold one.
TUNER_EXPORT int64_t tuner_unload(void* loaded) {
  return reporting_errors([&] {
    std::unique_ptr<Kernel> kernel(static_cast<Kernel*>(loaded));
    ContextScope scope(kernel->context);
    check(driver().cuModuleUnload(kernel->module), "unloading the cubin");
    return 0;
  });
}

TUNER_EXPORT int64_t tuner_workspace_bytes(const void* loaded, const int64_t* variables) {
  return reporting_errors([&] { return static_cast<const Kernel*>(loaded)->workspace_bytes(variables); });
}

// Returns 0 once every step is in the stream, or the number of the guard that refuses the call.
// The first variable is the workspace's address. Where that is 0 and one is needed, it is set here.
TUNER_EXPORT int64_t tuner_launch(const void* loaded, int64_t* variables, void* stream) {
  return reporting_errors([&]() -> int64_t {
    const Kernel& kernel = *static_cast<const Kernel*>(loaded);
    if (int64_t guard = kernel.refusal(variables)) return guard;
    ContextScope scope(kernel.context);
    PooledWorkspace pooled(variables[0] ? 0 : kernel.workspace_bytes(variables), static_cast<CUstream>(stream));
    if (pooled.address) variables[0] = pooled.address;
    for (const Step& step : kernel.steps) step.launch(variables, static_cast<CUstream>(stream));
    return 0;
  });
}
