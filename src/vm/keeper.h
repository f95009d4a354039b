// The host's end of a guest's port. It lives in the process that started the VMM, and lets any
// number of clients use the guest through a socket in the machine's directory. Nothing that the
// guest sends is trusted.
#pragma once
#include <chrono>
#include <list>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "vm/link.h"
#include "vm/machine.h"
#include "vm/session.h"

namespace lamella::vm {

// The process must block SIGPIPE. Calls throw Error.
class Keeper {
 public:
  struct Options {
    // What holds for every command, with one to run in the background. None for a restored guest.
    std::optional<GuestCommand> defaults;
    bool network = false;
    // It may stay silent for any time once it is ready, as while its VMM has paused it.
    bool detached = false;
  };

  Keeper(Machine& machine, os::Path directory, Options options);

  // Takes a non-blocking connection, as if it had come through the socket.
  void add_client(os::Fd socket);
  // Polls for a second at most, with the caller's descriptors too, and does what is to be done.
  void turn(std::span<pollfd> others = {});
  void request_stop();
  // Gives clients a moment to hear the last of the guest.
  void linger();

  bool is_ready() const { return is_ready_; }
  // The guest has unmounted its disk, or has failed.
  bool is_over() const { return stage_ == Stage::stopped || failure_; }
  // One line. Clients have been told.
  const std::optional<std::string>& failure() const { return failure_; }

 private:
  enum class Stage : std::uint8_t { starting, running, stopping, stopped };

  struct Client {
    Channel channel;
    // From its first frame to the guest's last.
    std::optional<JobId> job;
    bool has_finished = false;
    bool awaits_stop = false;
    bool is_dropped = false;
  };

  void poll_with(std::span<pollfd> others);
  void serve_guest();
  void begin(const Frame& hello);
  void handle_for_machine(const Frame& frame);
  void handle_for_job(Frame frame);
  void serve(Client& client);
  void forward(Client& client, Frame frame);
  bool drop_if_gone(const Client& client);
  static void tell(Client& client, Frame frame);
  void tick();
  void give_up(const std::string& why);

  Machine& machine_;
  os::Path directory_;
  Options options_;
  os::Fd listener_;
  Link link_;
  std::list<Client> clients_;
  // Those that the guest has not finished, with a client or without.
  std::set<JobId> jobs_;
  JobId next_job_ = kMachineJob;

  Stage stage_ = Stage::starting;
  bool is_ready_ = false;
  bool stop_requested_ = false;
  std::optional<std::string> failure_;
  std::chrono::steady_clock::time_point next_tick_;
  int silent_ticks_ = 0;
  // Since the start or the request to stop, whatever the guest has said meanwhile.
  int waiting_ticks_ = 0;
};

}  // namespace lamella::vm
