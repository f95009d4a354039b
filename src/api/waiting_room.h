#pragma once
#include <chrono>
#include <list>
#include <mutex>

namespace lamella::api {

// Where connections wait for their peers. It is bounded in number and in the memory that they hold,
// and makes room by cutting off the slowest. So slow clients cost a bounded amount, and never keep
// out a prompt one. Threads: any.
class WaitingRoom {
 public:
  using Clock = std::chrono::steady_clock;

  struct Wait {
    int socket = -1;
    // As for poll().
    short events = 0;
    // How long the peer has been keeping us.
    Clock::time_point since;
    Clock::time_point deadline = Clock::time_point::max();
    std::size_t held_bytes = 0;
  };

  // Returns the events that came about: none after the deadline, or if it was cut off.
  short wait(const Wait& wait);

 private:
  struct Seat {
    Wait wait;
    bool cut_off = false;
  };

  void make_room_beside(const Seat& newcomer);

  std::mutex mutex_;
  std::list<Seat> seats_;
};

}  // namespace lamella::api
