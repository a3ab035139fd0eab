// What is known to have ended before what, as vector clocks.
//
// The simulated card does all work at once, so a missing wait would give no wrong value. Instead,
// each use of memory is noted with its stream's time. Another stream that uses the same memory, with
// a write on either side, must have learnt of that time through an event or through the host.
#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

class Streams {
 public:
  using Id = std::pair<int, void*>;     // a card, and one of its streams
  using Clock = std::map<Id, int64_t>;  // how many of each stream's uses have ended

  // Notes a use of the allocation that starts at `data`. False if it may overlap with an earlier one.
  bool use(Id stream, const void* data, bool writes) {
    std::lock_guard guard(lock_);
    auto& clock = clocks_[stream];
    auto& uses = uses_[data];
    const bool is_safe = covers(clock, uses.write) && (!writes || covers(clock, uses.reads));
    if (writes) uses.write.clear(), uses.reads.clear();
    (writes ? uses.write : uses.reads)[stream] = ++clock[stream];
    return is_safe;
  }

  bool is_in_use(const void* data) {
    std::lock_guard guard(lock_);
    return !covers({}, uses_[data].write) || !covers({}, uses_[data].reads);
  }

  Clock now(Id stream) {
    std::lock_guard guard(lock_);
    return clocks_[stream];
  }

  bool has_ended(const Clock& event) {
    std::lock_guard guard(lock_);
    return covers({}, event);
  }

  void follow(Id stream, const Clock& event) {
    std::lock_guard guard(lock_);
    merge(clocks_[stream], event);
  }

  // These three are the host's waits. Whatever it queues afterwards, on any stream, comes later.
  void wait_for(const Clock& event) {
    std::lock_guard guard(lock_);
    merge(host_, event);
  }

  void wait_for_stream(Id stream) { wait_for(now(stream)); }

  void wait_for_card(int card) {
    std::lock_guard guard(lock_);
    for (auto& [stream, clock] : clocks_) {
      if (stream.first == card) merge(host_, clock);
    }
  }

 private:
  struct Uses { Clock write, reads; };

  static int64_t time_of(const Clock& clock, Id stream) {
    const auto found = clock.find(stream);
    return found == clock.end() ? 0 : found->second;
  }

  static void merge(Clock& into, const Clock& other) {
    for (auto [stream, time] : other) into[stream] = std::max(into[stream], time);
  }

  bool covers(const Clock& clock, const Clock& earlier) const {
    return std::all_of(earlier.begin(), earlier.end(), [&](const auto& use) {
      return use.second <= std::max(time_of(clock, use.first), time_of(host_, use.first));
    });
  }

  std::mutex lock_;
  Clock host_;
  std::map<Id, Clock> clocks_;
  std::unordered_map<const void*, Uses> uses_;
};
