#pragma once
#include "block/device.h"
#include "os/ownership.h"
#include "transport/fuse/channel.h"

namespace lamella::transport::fuse {

// The file itself: answers every request that does no I/O, at once.
class Node {
 public:
  Node(Channel channel, const block::Device& device, State& state, const os::Ownership& ownership);

  void answer(Slot& slot);
  std::size_t open_handles() const { return state_.handles.open; }

 private:
  void initialize(Slot& slot) const;
  void describe(Slot& slot) const;
  void change_attributes(Slot& slot);
  void open(Slot& slot);
  void count_handle(const Slot& slot, int change);

  Channel channel_;
  const block::Device& device_;
  State& state_;
};

}  // namespace lamella::transport::fuse
