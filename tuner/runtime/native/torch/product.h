// Runs a workload on PyTorch's tensors, with the record that its table gives or else with PyTorch's own kernel.
// `routes.py` writes the index that this reads. The two change together.
#pragma once

#include <unordered_map>

#include "tensors.h"

namespace {

// What a call's tensor must be, beyond its sizes.
struct Form {
  Text dtype_name;
  int64_t is_transposed, is_loaded_early;
  int32_t dtype;
  explicit Form(Source& reader)
      : dtype_name(reader), is_transposed(reader.word()), is_loaded_early(reader.word()),
        dtype(dtype_code(dtype_name)) {}
};

// The calls with one M on one device.
struct Choice {
  const Record* record = nullptr;  // null for PyTorch's kernel
  int64_t count = 0;
};

// A workload, labelled by its key. Its tables leave out the records that lose to PyTorch.
struct Route : Workload {
  std::vector<Form> forms;  // one for each tensor
  int64_t may_fall_back;    // PyTorch has one kernel for it, and it need not be batch-invariant

  struct Choices {
    std::mutex mutex;
    std::unordered_map<int64_t, Choice> known;  // by M * kMaxDevices + device
  };
  std::unique_ptr<Choices> choices = std::make_unique<Choices>();

  explicit Route(Source& reader) : Workload(reader), forms(reader.list<Form>()), may_fall_back(reader.word()) {}
};

struct Routes : Index {
  std::vector<Route> routes;
  explicit Routes(Source reader) : Index(reader), routes(reader.list<Route>()) {}
};

class Product {
 public:
  // `inputs` are A, B and the extras that are read.
  Product(const Index& index, const Route& route, const std::vector<View>& inputs, std::vector<float> numbers)
      : index_(index), route_(route), inputs_(inputs), numbers_(std::move(numbers)), device_(inputs[kA].device) {
    const auto is_read = [](const Tensor& each) { return !each.is_output; };
    const size_t read = std::count_if(route.tensors.begin(), route.tensors.end(), is_read);
    if (inputs.size() != read || numbers_.size() != route.numbers.size())
      throw Declined("the extras or the numbers are not those of the workload");
    const View& a = inputs[kA];
    const int64_t first_row = route.batch > 1;
    if (a.dimensions <= first_row || a.sizes[a.dimensions - 1] != route.k) throw Declined("a has the wrong shape");
    for (int64_t dimension = first_row; dimension < a.dimensions - 1; ++dimension) m_ *= a.sizes[dimension];
    if (m_ > INT32_MAX || device_ < 0) throw Declined("a has too many rows, or is not on a GPU");
  }

  Owned run() {
    Owned out = new_output(kC);
    if (!m_) return out;
    operands_.reserve(route_.tensors.size());
    for (size_t place = 0; place <= inputs_.size(); ++place)
      add_operand(place == kC ? View(out.get()) : inputs_[place - (place > kC)]);
    while (operands_.size() < route_.tensors.size())
      add_operand(View(further_outputs.emplace_back(new_output(operands_.size())).get()));
    Choice& choice = chosen();
    if (choice.record) {
      if (!launches(*choice.record, false) && !launches(*choice.record, true))
        throw Declined("the tuned kernel needs " + std::string(need_));
    } else if (route_.may_fall_back) {
      run_library();
    } else {
      throw Declined("no record serves " + std::string(route_.label) + " on this GPU, at M = " + std::to_string(m_));
    }
    __atomic_fetch_add(&choice.count, 1, __ATOMIC_RELAXED);
    return out;
  }

  std::vector<Owned> further_outputs;  // of `run`, which end the workload's tensors

 private:
  enum Place : size_t { kA, kB, kC, kFirstExtra };
  static constexpr int64_t kAllPermissions = -1;  // a route has only the tables of its own

  Owned new_output(size_t place) const {
    const View& a = inputs_[kA];
    std::vector<int64_t> sizes(a.sizes, a.sizes + a.dimensions), strides(a.dimensions, 1);
    sizes.back() = route_.tensors[place].columns;
    for (int64_t dimension = a.dimensions - 1; dimension > 0; --dimension)
      strides[dimension - 1] = strides[dimension] * std::max<int64_t>(sizes[dimension], 1);
    return allocate(a.dimensions, sizes.data(), strides.data(), route_.forms[place].dtype, device_);
  }

  // PyTorch holds 4-bit weights as bytes.
  static int64_t per_element(const Tensor& tensor) { return tensor.bits < 8 ? 8 / tensor.bits : 1; }

  int64_t columns_of(const Tensor& tensor) const { return tensor.columns ? tensor.columns / per_element(tensor) : m_; }

  // Rows along M are padded in a copy, so that every kernel takes them.
  int64_t pitch_of(const Tensor& tensor) const { return tensor.columns ? columns_of(tensor) : (m_ + 15) / 16 * 16; }

  void add_operand(const View& view) {
    const Tensor& tensor = route_.tensors[operands_.size()];
    const Form& form = route_.forms[operands_.size()];
    const int64_t rows = tensor.rows ? tensor.rows : m_, pitch = pitch_of(tensor);
    Matrices::Triple sizes = {tensor.batch, rows, columns_of(tensor)};
    Matrices::Triple dense = {rows * pitch, pitch, 1};
    if (form.is_transposed) std::swap(sizes[1], sizes[2]), std::swap(dense[1], dense[2]);
    if (!operands_.emplace_back(view, sizes, dense).has_shape || view.dtype != form.dtype || view.device != device_ ||
        !view.data)
      throw Declined(std::string(tensor.name) + " has the wrong shape, type or device, or no memory");
  }

  // Chooses as for dense tensors, since a copy is quicker than a record for any alignment.
  Choice& chosen() const {
    std::lock_guard<std::mutex> lock(route_.choices->mutex);
    const int64_t key = m_ * kMaxDevices + device_;
    if (auto found = route_.choices->known.find(key); found != route_.choices->known.end()) return found->second;
    Choice choice;
    if (!route_.tables.empty()) {
      TunerCall call = bare_call();
      call.a_pitch = pitch_of(route_.tensors[kA]);
      const Operands dense(route_, call, false);
      choice.record = select(index_, route_, kAllPermissions, dense, device_at(device_), TUNER_FIT_SAFE).record;
    }
    return route_.choices->known[key] = choice;
  }

  TunerCall bare_call() const {
    TunerCall call = tuner_call("", m_, route_.n, route_.k, nullptr, nullptr, nullptr, nullptr);
    call.batch = route_.batch;
    return call;
  }

  TunerOperand stored(size_t place) const {
    const Matrices& each = operands_[place];
    const bool is_transposed = route_.forms[place].is_transposed;
    const int64_t packed = per_element(route_.tensors[place]);
    return {route_.tensors[place].name.data(), each.view.data, each.strides[1 + is_transposed] * packed,
            each.strides[2 - is_transposed], each.strides[0] * packed, 0};
  }

  bool is_usable(size_t place) const {
    const Matrices& each = operands_[place];
    const TunerOperand given = stored(place);
    const int64_t columns = each.sizes[2 - route_.forms[place].is_transposed] * per_element(route_.tensors[place]);
    const bool has_whole_rows = given.column_stride == 1 && given.row_stride >= columns;
    const bool is_aligned = reinterpret_cast<uintptr_t>(given.data) * 8 % route_.tensors[place].bits == 0;
    return each.is_even && is_aligned && (has_whole_rows || !route_.tensors[place].has_whole_rows);
  }

  // A kernel may load weights while the one before it still runs, so A is copied behind any of those.
  void copy_inputs(bool unless_dense) {
    bool has_fresh_weights = false;
    for (size_t place = operands_.size(); place-- > 0;) {
      const bool is_kept = unless_dense ? operands_[place].is_dense() : is_usable(place);
      if (route_.tensors[place].is_output || (is_kept && !(place == kA && has_fresh_weights))) continue;
      operands_[place].replace_by_copy();
      has_fresh_weights |= route_.forms[place].is_loaded_early;
    }
  }

  // Tells whether the record's guards took the call.
  bool launches(const Record& record, bool with_dense_inputs) {
    copy_inputs(with_dense_inputs);
    std::vector<TunerOperand> extras;
    for (size_t place = kFirstExtra; place < operands_.size(); ++place) extras.push_back(stored(place));
    for (size_t i = 0; i < numbers_.size(); ++i) extras.push_back(tuner_number(route_.numbers[i].data(), numbers_[i]));
    const TunerOperand a = stored(kA), b = stored(kB);
    TunerCall call = bare_call();
    call.a = a.data, call.a_pitch = a.row_stride, call.a_batch_stride = a.batch_stride;
    call.b = b.data, call.b_pitch = b.row_stride, call.b_batch_stride = b.batch_stride;
    call.c = const_cast<void*>(operands_[kC].view.data);
    call.operands = extras.data(), call.operand_count = extras.size();
    const Operands operands(route_, call, true);
    const Device& device = device_at(device_);
    Selection selection;
    if (!selection.tries(record, operands, device)) return need_ = selection.need, false;
    Owned workspace;  // PyTorch's allocator gives it out again only to later work in the same stream
    if ((call.workspace_bytes = selection.workspace_bytes())) {
      const int64_t bytes = call.workspace_bytes + 255, step = 1;  // a user's allocator may align less
      workspace = allocate(1, &bytes, &step, torch().uint8, device_);
      call.workspace = reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(View(workspace.get()).data) + 255) & -256);
    }
    check_torch(torch().aoti_torch_get_current_cuda_stream(device_, &call.stream), "reading the current stream");
    selection.launch(operands, device, call.stream);
    return true;
  }

  void run_library() {
    const Torch& api = torch();
    const bool is_batch = route_.batch > 1;
    const Matrices::Axis first = is_batch ? Matrices::kProducts : Matrices::kRows;
    const Owned a = operands_[kA].merged(first), b = operands_[kB].merged(first), c = operands_[kC].merged(first);
    if (operands_.size() == kFirstExtra) {
      auto multiply = is_batch ? api.aoti_torch_cuda_bmm_out : api.aoti_torch_cuda_mm_out;
      return check_torch(multiply(c.get(), a.get(), b.get()), "multiplying");
    }
    const Owned bias = operands_[kFirstExtra].merged(Matrices::kColumns);
    auto multiply = is_batch ? api.aoti_torch_cuda_baddbmm_out : api.aoti_torch_cuda_addmm_out;
    check_torch(multiply(c.get(), bias.get(), a.get(), b.get(), 1, 1), "multiplying");
  }

  const Index& index_;
  const Route& route_;
  const std::vector<View>& inputs_;
  const std::vector<float> numbers_;
  const int32_t device_;
  int64_t m_ = 1;
  std::vector<Matrices> operands_;  // in the order of the workload's tensors
  std::string_view need_;           // of the guard that last refused
};

}  // namespace
