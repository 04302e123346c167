#include "fuzz/campaign/schedule.hpp"

namespace attncheck {
namespace {

// The generator may give every Nth case a kind of its own. With a prime stride, a kind that the kernel always
// refuses is not replaced by itself.
constexpr uint64_t kLeastStride = 101;

uint64_t prime_from(uint64_t number) {
  const auto is_prime = [](uint64_t n) {
    for (uint64_t factor = 2; factor * factor <= n; ++factor) {
      if (n % factor == 0) return false;
    }
    return true;
  };
  while (!is_prime(number)) ++number;
  return number;
}

}  // namespace

Schedule::Schedule(Share share, std::optional<uint64_t> cases) : share_(share) {
  if (!cases) return;
  const auto runs_of = [&](uint64_t count) { return (count + share.run_length - 1) / share.run_length; };
  places_ = share.count_among(*cases);
  planned_runs_ = runs_of(places_);
  stride_ = prime_from(std::max(kLeastStride, runs_of(*cases))) * share.run_length;
}

uint64_t Schedule::case_number(uint64_t place) const {
  const uint64_t run = place / share_.run_length;
  if (run < planned_runs_) return share_.case_number(place);
  const std::lock_guard lock(mutex_);
  return added_runs_.at(run - planned_runs_) + place % share_.run_length;
}

void Schedule::replace(uint64_t place) {
  if (places_ == UINT64_MAX) return;
  if (places_++ % share_.run_length != 0) return;
  const uint64_t first = case_number(place - place % share_.run_length) + stride_;
  const std::lock_guard lock(mutex_);
  added_runs_.push_back(first);
}

}  // namespace attncheck
