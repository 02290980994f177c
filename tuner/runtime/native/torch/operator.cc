// The kernels of `tuner::linear`, `matmul` and `_pair` for PyTorch's dispatcher. `native.py` is their Python side.
// Only a workload's first call asks Python, for its table. A call that they decline goes to an operator in Python.

#include <array>
#include <optional>

#include "product.h"

namespace {

// An argument or a result of a boxed kernel: a number, or a handle that the receiver owns.
using Value = uint64_t;
using Boxed = void (*)(Value*, uint64_t, uint64_t);
constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

struct Dispatcher {
  TUNER_TORCH_MEMBER(aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t, void**)
  TUNER_TORCH_MEMBER(torch_library_impl, void*, const char*, Boxed, uint64_t)
  TUNER_TORCH_MEMBER(torch_call_dispatcher, const char*, const char*, Value*, uint64_t)
  TUNER_TORCH_MEMBER(torch_list_size, Value, size_t*)
  TUNER_TORCH_MEMBER(torch_list_get_item, Value, size_t, Value*)
  TUNER_TORCH_MEMBER(torch_delete_list, Value)
  TUNER_TORCH_MEMBER(torch_string_length, Value, size_t*)
  TUNER_TORCH_MEMBER(torch_string_c_str, Value, const char**)
  TUNER_TORCH_MEMBER(torch_delete_string, Value)
};

const Dispatcher& dispatcher() {
  static const Dispatcher instance;
  return instance;
}

Handle tensor_in(Value value) { return reinterpret_cast<Handle>(value); }

bool bool_in(Value value) { return value & 0xff; }

std::string_view text_in(Value value) {
  const char* text;
  size_t length;
  dispatcher().torch_string_c_str(value, &text), dispatcher().torch_string_length(value, &length);
  return {text, length};
}

template <class Visit>
void for_each_in(Value list, Visit visit) {
  size_t count;
  dispatcher().torch_list_size(list, &count);
  for (size_t i = 0; i < count; ++i) {
    Value item;
    dispatcher().torch_list_get_item(list, i, &item), visit(item);
  }
}

// ---- Routes

// A route with the bytes that it points into. It is never freed, since a graph may still launch its kernels.
struct Loaded {
  std::vector<int64_t> words;
  Routes index;
  explicit Loaded(std::vector<int64_t> given)
      : words(std::move(given)), index(Source(reinterpret_cast<const char*>(words.data()))) {}
};

// Gives the route for a database, a workload's key and a device, or null after an error.
using Finder = const Loaded* (*)(const char* db, const char* workload, int32_t device);

// Never destroyed, since other threads may still call while the process ends.
struct Known {
  Finder find;
  std::mutex mutex;
  std::unordered_map<std::string, const Loaded*> routes;
  int64_t generation = 0;
}& known = *new Known;

thread_local bool is_recording;

// The stable ABI passes on no exception, so Python hands over its error with `tuner_torch_fail`.
thread_local std::optional<std::string> python_error;

[[noreturn]] void throw_python_error() {
  throw std::runtime_error(std::exchange(python_error, std::nullopt).value_or("Python failed, and has logged why"));
}

Product product_of(std::string_view db, std::string_view workload, const std::vector<View>& inputs,
                   std::vector<float> numbers) {
  thread_local std::string name;
  const int32_t device = inputs[0].device;
  name.assign(db).append(1, '\0').append(workload).append(1, static_cast<char>(device));
  std::unique_lock<std::mutex> lock(known.mutex);
  auto found = known.routes.find(name);
  const Loaded* loaded = found == known.routes.end() ? nullptr : found->second;
  const int64_t generation = known.generation;
  lock.unlock();  // Python may wait for a thread that needs it
  if (!loaded) {
    const std::string kept = name;
    if (device < 0) throw Declined("its tensors are not all on a GPU");
    if (!(loaded = known.find(db.data(), workload.data(), device))) throw_python_error();
    std::lock_guard<std::mutex> again(known.mutex);
    if (generation == known.generation) known.routes[kept] = loaded;
  }
  return Product(loaded->index, loaded->index.routes[0], inputs, std::move(numbers));
}

// ---- The operators. `run` borrows the arguments, and gives null for a call that is Python's.

template <size_t kCount>
using Results = std::array<Owned, kCount>;

struct Linear {
  enum { kX, kWeight, kBias, kDb, kConstantB, kBatchInvariant };
  static constexpr const char* kInPython = "tuner::_linear_in_python";

  // An optional argument is null, or points to its value.
  static Value* bias_in(const Value* stack) { return reinterpret_cast<Value*>(stack[kBias]); }

  // Only Python can tell whether float32 may be rounded to tf32.
  static Results<1> run(const Value* stack) {
    std::vector<View> inputs = {View(tensor_in(stack[kX])), View(tensor_in(stack[kWeight]))};
    if (bias_in(stack)) inputs.emplace_back(tensor_in(*bias_in(stack)));
    View& weight = inputs[1];
    const bool is_half = weight.dtype == torch().float16 || weight.dtype == torch().bfloat16;
    const bool is_empty = !inputs[0].data || !weight.data;
    if (is_recording || !is_half || is_empty) return {};
    if (weight.dimensions != 2 || (bias_in(stack) && inputs[2].dimensions != 1)) return {};
    const std::string workload = workload_of(weight, stack);
    const int64_t sizes[] = {weight.sizes[1], weight.sizes[0]}, strides[] = {weight.strides[1], weight.strides[0]};
    weight.sizes = sizes, weight.strides = strides;
    return {product_of(text_in(stack[kDb]), workload, inputs, {}).run()};
  }

  // As `workload_of` in workloads.py.
  static std::string workload_of(const View& weight, const Value* stack) {
    const int64_t n = weight.sizes[0], k = weight.sizes[1];
    const bool is_kn = weight.strides[0] == 1 && weight.strides[1] != 1 && std::min(n, k) > 1;
    std::string key;
    key.reserve(160);
    key.append(R"({"m":1,"n":)").append(std::to_string(n)).append(R"(,"k":)").append(std::to_string(k));
    if (weight.dtype == torch().bfloat16) key += R"(,"dtype":"bfloat16")";
    if (!is_kn) key += R"(,"b_layout":"nk")";
    if (bias_in(stack)) key += R"(,"epilogue":"bias")";
    if (bool_in(stack[kConstantB])) key += R"(,"constant_b":true)";
    if (bool_in(stack[kBatchInvariant])) key += R"(,"batch_invariant":true)";
    key += '}';
    return key;
  }

  static void release(const Value* stack) {
    Release()(tensor_in(stack[kX])), Release()(tensor_in(stack[kWeight]));
    if (bias_in(stack)) Release()(tensor_in(*bias_in(stack)));
    delete bias_in(stack);
    dispatcher().torch_delete_string(stack[kDb]);
  }
};

// What a call brings besides A and the database, from `first` on.
struct Arguments {
  enum { kB, kExtras, kNumbers, kWorkload };
  const Value* first;

  std::vector<View> inputs(Handle a) const {
    std::vector<View> views = {View(a), View(tensor_in(first[kB]))};
    for_each_in(first[kExtras], [&](Value each) { views.emplace_back(tensor_in(each)); });
    return views;
  }

  std::vector<float> numbers() const {
    std::vector<float> found;
    for_each_in(first[kNumbers], [&](Value each) {
      double number;
      std::memcpy(&number, &each, sizeof number), found.push_back(number);
    });
    return found;
  }

  Owned multiply(Value db, Handle a) const {
    return product_of(text_in(db), text_in(first[kWorkload]), inputs(a), numbers()).run();
  }

  void release() const {
    Release()(tensor_in(first[kB]));
    for_each_in(first[kExtras], [](Value each) { Release()(tensor_in(each)); });
    dispatcher().torch_delete_list(first[kExtras]), dispatcher().torch_delete_list(first[kNumbers]);
    dispatcher().torch_delete_string(first[kWorkload]);
  }
};

struct Matmul {
  enum { kA, kArguments, kDb = 5 };
  static constexpr const char* kInPython = "tuner::_matmul_in_python";

  static Results<1> run(const Value* stack) {
    return {Arguments{stack + kArguments}.multiply(stack[kDb], tensor_in(stack[kA]))};
  }

  static void release(const Value* stack) {
    Release()(tensor_in(stack[kA])), Arguments{stack + kArguments}.release();
    dispatcher().torch_delete_string(stack[kDb]);
  }
};

struct Pair {
  enum { kA, kFirst, kSecond = 5, kDb = 9, kStarted, kFinished, kNorm, kEdges };
  static constexpr const char* kInPython = "tuner::_pair_in_python";

  static Results<2> run(const Value* stack) {
    const View a(tensor_in(stack[kA]));
    bool splits = false;
    for_each_in(stack[kEdges], [&](int64_t edge) { splits ^= a.dimensions == 2 && edge <= a.sizes[0]; });
    if (splits) return split(stack);
    Owned first = Arguments{stack + kFirst}.multiply(stack[kDb], tensor_in(stack[kA]));
    Owned second = Arguments{stack + kSecond}.multiply(stack[kDb], first.get());
    return {std::move(first), std::move(second)};
  }

  // The norm's tensors move to the first product, whose further outputs are the second's A and its last extra.
  static Results<2> split(const Value* stack) {
    const Arguments first{stack + kFirst}, second{stack + kSecond};
    const std::string_view db = text_in(stack[kDb]);
    std::vector<View> inputs = first.inputs(tensor_in(stack[kA])), next = second.inputs(tensor_in(stack[kA]));
    size_t moved = 0;
    for_each_in(stack[kNorm], [&](Value extra) {
      const size_t place = 2 + extra - moved++;
      inputs.push_back(next.at(place)), next.erase(next.begin() + place);
    });
    Product started = product_of(db, text_in(stack[kStarted]), inputs, first.numbers());
    Owned result = started.run();
    next[0] = View(started.further_outputs.at(0).get()), next.emplace_back(started.further_outputs.at(1).get());
    return {std::move(result), product_of(db, text_in(stack[kFinished]), next, second.numbers()).run()};
  }

  static void release(const Value* stack) {
    Release()(tensor_in(stack[kA])), Arguments{stack + kFirst}.release(), Arguments{stack + kSecond}.release();
    for (int text : {kDb, kStarted, kFinished}) dispatcher().torch_delete_string(stack[text]);
    for (int list : {kNorm, kEdges}) dispatcher().torch_delete_list(stack[list]);
  }
};

void call_python(const char* name, Value* stack, size_t results) {
  if (dispatcher().torch_call_dispatcher(name, "", stack, kAbiVersion)) throw_python_error();
  if (!python_error) return;
  for (size_t i = 0; i < results; ++i) Release()(tensor_in(stack[i]));
  throw_python_error();
}

template <class Operator>
void boxed(Value* stack, uint64_t, uint64_t) {
  decltype(Operator::run(stack)) results;
  try {
    results = Operator::run(stack);
  } catch (const Declined& reason) {
    last_error = reason.what();
  } catch (...) {
    Operator::release(stack);
    throw;
  }
  if (!results[0]) return call_python(Operator::kInPython, stack, results.size());
  Operator::release(stack);
  for (Owned& each : results) *stack++ = reinterpret_cast<Value>(each.release());
}

}  // namespace

// Registers the kernels for a dispatch key, and returns PyTorch's handle of that.
TUNER_EXPORT int64_t tuner_torch_start(const char* key, Finder find) {
  return reporting_errors([&] {
    torch(), known.find = find;
    const Dispatcher& api = dispatcher();
    void* library;
    check_torch(api.aoti_torch_library_init_impl("tuner", key, "operator.cc", __LINE__, &library) ||
                    api.torch_library_impl(library, "linear", boxed<Linear>, kAbiVersion) ||
                    api.torch_library_impl(library, "_linear", boxed<Linear>, kAbiVersion) ||
                    api.torch_library_impl(library, "matmul", boxed<Matmul>, kAbiVersion) ||
                    api.torch_library_impl(library, "_pair", boxed<Pair>, kAbiVersion),
                "registering our operators");
    return reinterpret_cast<int64_t>(library);
  });
}

// Reads an index with one route, and returns its handle.
TUNER_EXPORT int64_t tuner_torch_load(const char* index, size_t bytes) {
  return reporting_errors([&] {
    std::vector<int64_t> words((bytes + 7) / 8);
    std::memcpy(words.data(), index, bytes);
    return reinterpret_cast<int64_t>(new Loaded(std::move(words)));
  });
}

// Makes the next call of each workload ask for its route again.
TUNER_EXPORT void tuner_torch_forget() {
  std::lock_guard<std::mutex> lock(known.mutex);
  known.routes.clear(), ++known.generation;
}

// Takes up to `most` of a route's counts, each as M, whether our kernel ran, and the calls. Returns how many.
TUNER_EXPORT int64_t tuner_torch_take_counts(const Loaded* loaded, int64_t (*counts)[3], int64_t most) {
  Route::Choices& choices = *loaded->index.routes[0].choices;
  std::lock_guard<std::mutex> lock(choices.mutex);
  int64_t taken = 0;
  for (auto& [key, choice] : choices.known) {
    if (taken == most) break;
    int64_t* count = counts[taken];
    count[0] = key / kMaxDevices, count[1] = choice.record != nullptr;
    taken += (count[2] = __atomic_exchange_n(&choice.count, 0, __ATOMIC_RELAXED)) > 0;
  }
  return taken;
}

// While it is set, Python gets this thread's calls of `linear`.
TUNER_EXPORT void tuner_torch_record(bool is_set) { is_recording = is_set; }

TUNER_EXPORT void tuner_torch_fail(const char* message) { python_error = message; }
