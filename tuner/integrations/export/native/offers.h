// The records that may serve a call, in the order of `Catalogue.offers`. A test holds the two together.
// Among borrowed records that order turns on M itself, so it cannot be tabled.
#pragma once

#include <tuple>

#include "call.h"
#include "devices.h"

namespace {

class Offers {
 public:
  Offers(const Workload& workload, int64_t permissions, const Device& device, int64_t m)
      : workload_(workload), permissions_(permissions), device_(device), m_(m) {
    for (const Table& table : workload.tables) {
      auto span = std::partition_point(table.spans.begin(), table.spans.end(),
                                       [&](const Span& each) { return each.last_m < m; });
      const Record& record = bundle().records[span->record];
      if (!may_serve(record)) continue;
      Place place{&table, span, workload.is_batch_invariant ? at_every_m(table, record) : at_this_m(*span, record)};
      auto later = [&](const Place& each) { return place.precedence < each.precedence; };
      places_.insert(std::find_if(places_.begin(), places_.end(), later), place);
    }
    if (workload.is_batch_invariant && !empty()) places_.resize(1);
  }

  bool empty() const { return places_.empty(); }

  // Each table's pick, then its larger and its smaller records, and then the safe ones.
  template <class Takes>
  bool until(Takes takes) const {
    for (const Place& place : places_)
      if (takes(place.span->record, place.span->is_tuned ? TUNER_FIT_TUNED : TUNER_FIT_BORROWED)) return true;
    auto lends = [&](const Span& span) { return takes(span.record, TUNER_FIT_BORROWED); };
    for (const Place& place : places_)
      if (std::any_of(place.span + 1, place.table->spans.end(), lends) ||
          std::any_of(std::make_reverse_iterator(place.span), place.table->spans.rend(), lends))
        return true;
    for (bool foreign : {false, true})
      for (const Word& safe : workload_.safe) {
        const Record& record = bundle().records[safe.value];
        if (may_serve(record) && is_foreign(record) == foreign && gives_the_same_bits(record) &&
            takes(safe.value, TUNER_FIT_SAFE))
          return true;
      }
    return false;
  }

  // As a report found, at the call's M or at the record's.
  bool library_is_faster(const Record& record) const {
    return std::any_of(workload_.slower.begin(), workload_.slower.end(), [&](const Subject& found) {
      bool is_of_call = found.m == m_ && found.permissions == permissions_;
      bool is_of_record = (found.m == m_ || found.m == record.m) && found.permissions == record.permissions;
      return (is_of_call || is_of_record) && (found.card == device_.card || found.card == record.card);
    });
  }

 private:
  using Precedence = std::tuple<bool, bool, int64_t, int64_t, double, double>;

  struct Place {
    const Table* table;
    std::vector<Span>::const_iterator span;
    Precedence precedence;
  };

  bool may_serve(const Record& record) const {
    return !(record.permissions & ~permissions_) && bundle().cards[record.card].capability == device_.capability;
  }

  bool is_foreign(const Record& record) const { return record.card != device_.card; }

  bool gives_the_same_bits(const Record& safe) const {
    if (!workload_.is_batch_invariant) return true;
    const Record& tuned = bundle().records[places_[0].span->record];
    return safe.card == tuned.card && safe.permissions == (tuned.permissions & kFastMath);
  }

  Precedence at_this_m(const Span& span, const Record& record) const {
    if (span.is_tuned)
      return {false, record.is_predicted, -record.permissions, is_foreign(record), record.m != m_, record.time_us};
    double bound = record.time_us ? (m_ + record.m - 1) / record.m * record.time_us
                                  : std::max(1.0 * m_ / record.m, 1.0 * record.m / m_);
    return {true, record.is_predicted, is_foreign(record), 0, bound, -record.permissions};
  }

  Precedence at_every_m(const Table& table, const Record& record) const {
    return {false, table.is_predicted, -record.permissions, is_foreign(record), record.card, 0};
  }

  const Workload& workload_;
  int64_t permissions_;
  const Device& device_;
  int64_t m_;
  std::vector<Place> places_;
};

}  // namespace
