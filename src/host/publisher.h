#pragma once
#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <set>

#include "host/host.h"

namespace lamella::host {

// Empties the outbox in the background, and lets others wait for that. Threads: any.
class Publisher {
 public:
  explicit Publisher(Host& host) : host_(host) {}

  // Puts what `ref` holds now into the outbox.
  void push(const std::string& ref, bool replace);
  // Returns once the name is in the store. Throws why it is not: at the first failure, or with a
  // timeout, once that is over or the failure is final.
  void await(const std::string& name, std::optional<std::chrono::milliseconds> timeout,
             const Progress& progress);

  struct Refusal {
    std::string name;
    std::string message;
  };
  // The latest parcels that were given up.
  std::vector<Refusal> refusals();

  void wake();
  // Two, so that one large upload does not hold up every snapshot.
  std::array<Chore, 2> lanes{Chore{"publish", [this](const std::stop_token& stop) { run(stop); }},
                             Chore{"publish", [this](const std::stop_token& stop) { run(stop); }}};

 private:
  struct Outcome {
    // Counts all outcomes.
    std::uint64_t number = 0;
    std::string name;
    // None for a success.
    std::optional<Error> failure;
    // The parcel was given up, or waits for another try. Neither, if it was cancelled.
    bool refused = false;
    bool still_queued = false;
    bool unavailable = false;
  };
  struct Delivery {
    std::uint64_t done = 0;
    std::uint64_t total = 1;
  };

  void run(const std::stop_token& stop);
  bool claim_disk(const std::string& disk, std::set<std::string>& claimed);
  void deliver(const catalog::Parcel& parcel, const std::stop_token& stop);
  const Outcome* last_outcome_of(const std::string& name) const;

  Host& host_;
  std::mutex mutex_;
  std::condition_variable changed_;
  // A disk's snapshots go in order, so one lane has them all until its round ends.
  std::set<std::string> claimed_disks_;
  std::map<std::string, Delivery> deliveries_;
  std::deque<Outcome> outcomes_;
};

}  // namespace lamella::host
