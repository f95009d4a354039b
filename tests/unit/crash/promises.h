// What a user has been promised: a reference too simple to be wrong.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace lamella::crash {

class Violation : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Each sector is filled with one number. 0 is zeros.
using Sectors = std::vector<std::uint32_t>;
std::vector<std::byte> bytes_of(const Sectors& sectors);
Sectors sectors_in(std::span<const std::byte> bytes);

struct Volume {
  bool is_disk = false;
  Sectors sectors;

  bool operator==(const Volume&) const = default;
};

// What there is to see of a host.
struct Seen {
  bool has_store = false;
  std::map<std::string, Volume> volumes;
  // Outside the root: "store:NAME" and "file:NAME".
  std::map<std::string, Volume> copies;
};

struct Expected : Volume {
  // Sectors with their earlier numbers, which may come back.
  using Earlier = std::set<std::pair<std::size_t, std::uint32_t>>;

  Earlier unflushed;
  // Of a write that is under way.
  Earlier unfinished;
};

// One state that the root may be in.
struct Outcome {
  bool has_store = false;
  std::map<std::string, Expected> volumes;
};

enum class Loss : std::uint8_t { nothing, unflushed };

struct Promises {
  // While a command runs: without it, and with it.
  std::vector<Outcome> outcomes{1};
  // What each copy may be, the newest last. None stands for its absence.
  std::map<std::string, std::vector<std::optional<Volume>>> copies;

  // The first outcome that fits. Throws Violation.
  std::size_t fit(const Seen& seen, Loss loss) const;
  // Throws Violation.
  void check_copies(const Seen& seen) const;
  // Has that outcome go on from what was seen.
  void learn(std::size_t outcome, const Seen& seen);
};

// After a power cut all that is there is durable.
Promises promises_to_keep(const Seen& seen);

}  // namespace lamella::crash
