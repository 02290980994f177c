// Takes a call from its flags and sizes to a record, and hands that to the launcher.
// A bundle's own functions only pass their arguments on to those at the end of this file.

#include "offers.h"
#include "operands.h"

namespace {

// A caller may miss on every call, so a miss is returned and not thrown.
TunerStatus miss(std::string reason) {
  last_error = std::move(reason);
  return TUNER_MISS;
}

void check_header(const TunerCall* call) {
  if (!call) throw BadCall("the call is NULL");
  if (call->version < 1 || call->version > TUNER_CALL_VERSION)
    throw BadCall("the call has version " + std::to_string(call->version) + ", and this bundle takes up to " +
                  std::to_string(TUNER_CALL_VERSION) + ": start from tuner_call() in this bundle's header");
  for (auto [name, size] : {std::pair{"m", call->m}, {"n", call->n}, {"k", call->k}, {"batch", call->batch}})
    if (size < 0 || size > bundle().max_size)
      throw BadCall(std::string(name) + " must be from 0 to " + std::to_string(bundle().max_size) + ", not " +
                    std::to_string(size));
  if (call->worst_fit < TUNER_FIT_TUNED || call->worst_fit > TUNER_FIT_SAFE)
    throw BadCall("worst_fit must be a TunerFit, not " + std::to_string(call->worst_fit));
}

std::string described(const TunerCall& call) {
  return std::to_string(call.m) + "x" + std::to_string(call.n) + "x" + std::to_string(call.k) +
         (call.workload && *call.workload ? std::string(" ") + call.workload : "") +
         (call.batch > 1 ? " --batch " + std::to_string(call.batch) : "");
}

std::vector<Workload>::const_iterator first_of_sizes(const TunerCall& call) {
  return std::partition_point(bundle().workloads.begin(), bundle().workloads.end(), [&](const Workload& each) {
    return std::pair(each.n, each.k) < std::pair(call.n, call.k);
  });
}

bool has_sizes(std::vector<Workload>::const_iterator each, const TunerCall& call) {
  return each != bundle().workloads.end() && each->n == call.n && each->k == call.k;
}

const Workload* workload_of(const TunerCall& call, const Flags& flags) {
  for (auto each = first_of_sizes(call); has_sizes(each, call); ++each)
    if (each->batch == call.batch && flags.name(*each)) return &*each;
  return nullptr;
}

TunerStatus miss_of_record(const TunerCall& call, const std::string& where) {
  std::string reason = "the bundle has no record for " + described(call) + where;
  for (auto first = first_of_sizes(call), each = first; has_sizes(each, call); ++each)
    reason += (each == first ? ". It has " : "; ") + std::string(each->offer);
  return miss(std::move(reason));
}

std::vector<int64_t> variables_of(const Record& record, const Operands& operands) {
  std::vector<int64_t> variables(record.slots.size());
  for (size_t i = 0; i < variables.size(); ++i) variables[i] = operands.variables[record.slots[i].value];
  return variables;
}

// The first offer whose guards take a call.
struct Pick {
  int64_t record = -1;
  TunerFit fit;
  std::vector<int64_t> variables;
  std::string_view need;  // of the first that refused

  Pick(const Offers& offers, const Device& device, const Operands& operands, int32_t worst_fit) {
    offers.until([&](int64_t offered, TunerFit its_fit) {
      if (its_fit > worst_fit) return false;
      variables = variables_of(bundle().records[offered], operands);
      int64_t guard = device.planned(offered).refusal(variables.data());
      if (guard && need.empty()) need = bundle().records[offered].needs[guard - 1];
      if (!guard) record = offered, fit = its_fit;
      return !guard;
    });
  }

  std::string obstacle() const {
    return need.empty() ? " was tuned for another M, which worst_fit refuses" : " needs " + std::string(need);
  }
};

TunerChoice choice_of(const Pick& pick, const Offers& offers, const Device& device, size_t workspace_bytes) {
  const Record& record = bundle().records[pick.record];
  return {pick.fit, record.is_predicted != 0, record.card == device.card, offers.library_is_faster(record),
          record.m, record.time_us, workspace_bytes, bundle().cards[record.card].name.data(), record.schedule.data()};
}

// With a `choice` to fill, nothing is launched.
TunerStatus serve(const TunerCall& call, TunerChoice* choice) {
  Flags flags(call.workload, bundle().columns);
  if (choice) *choice = {TUNER_FIT_TUNED, 0, 1, 0, 0, 0, 0, "", ""};
  if (!call.m || !call.n || !call.batch) return TUNER_DONE;
  const Workload* workload = workload_of(call, flags);
  if (!workload) return miss_of_record(call, "");
  Operands operands(*workload, call, !choice);
  const Device& device = device_at(call.device);
  operands.variables[kMultiprocessors] = device.multiprocessors;
  Offers offers(*workload, flags.permissions, device, call.m);
  if (offers.empty()) return miss_of_record(call, std::string(" on ") + device.name);
  Pick pick(offers, device, operands, call.worst_fit);
  if (pick.record < 0) return miss("the kernel for " + described(call) + pick.obstacle());
  int64_t workspace_bytes = device.planned(pick.record).workspace_bytes(pick.variables.data());
  if (!choice) pick.variables[kWorkspace] = operands.workspace(workspace_bytes);
  const Kernel& kernel = device.loaded(pick.record);
  if (!choice) return tuner_launch(&kernel, pick.variables.data(), call.stream) ? TUNER_FAILED : TUNER_DONE;
  *choice = choice_of(pick, offers, device, workspace_bytes);
  return TUNER_DONE;
}

TunerStatus with_status(const TunerCall* call, TunerChoice* choice) noexcept {
  try {
    check_header(call);
    return serve(*call, choice);
  } catch (const BadCall& error) {
    last_error = error.what();
    return TUNER_BAD_CALL;
  } catch (const std::exception& error) {
    last_error = error.what();
    return TUNER_FAILED;
  }
}

}  // namespace

extern "C" TunerStatus tuner_run_(const TunerCall* call) { return with_status(call, nullptr); }

extern "C" TunerStatus tuner_prepare_(const TunerCall* call, TunerChoice* choice) {
  TunerChoice unwanted;
  return with_status(call, choice ? choice : &unwanted);
}

extern "C" const char* tuner_message_() { return last_error.c_str(); }
