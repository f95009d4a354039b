#include "transport/fuse/node.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <ctime>

namespace lamella::transport::fuse {

Node::Node(Channel channel, const block::Device& device, State& state,
           const os::Ownership& ownership)
    : channel_(channel), device_(device), state_(state) {
  if (state.attributes.mode != 0) return;
  const mode_t mode = ownership.mode.value_or(device.read_only() ? 0400U : 0600U);
  state.attributes = {.mode = S_IFREG | (mode & 0666U),
                      .uid = ownership.user.value_or(::geteuid()),
                      .gid = ownership.group.value_or(::getegid()),
                      .time = static_cast<std::uint64_t>(std::time(nullptr))};
}

void Node::answer(Slot& slot) {
  switch (slot.header.opcode) {
    case FUSE_INIT:
      initialize(slot);
      break;
    case FUSE_GETATTR:
      describe(slot);
      break;
    case FUSE_SETATTR:
      change_attributes(slot);
      break;
    case FUSE_OPEN:
      open(slot);
      break;
    case FUSE_RELEASE:
      count_handle(slot, -1);
      channel_.answer(slot, 0);
      break;
    case FUSE_STATFS:  // A loop device takes its discard granularity from here.
      channel_.answer_with(
          slot, fuse_statfs_out{
                    {.bsize = block::kBlockBytes, .namelen = 255, .frsize = block::kBlockBytes}});
      break;
    case FUSE_FORGET:
    case FUSE_BATCH_FORGET:
    case FUSE_INTERRUPT:  // Like a disk, we finish what we have begun.
      Channel::discard(slot);
      break;
    default:
      channel_.answer(slot, ENOSYS);
  }
}

void Node::initialize(Slot& slot) const {
  constexpr std::uint32_t kWanted =
      FUSE_ASYNC_READ | FUSE_ASYNC_DIO | FUSE_BIG_WRITES | FUSE_MAX_PAGES;
  const auto offer = slot.arguments_as<fuse_init_in>();
  channel_.answer_with(slot, fuse_init_out{.major = FUSE_KERNEL_VERSION,
                                           .minor = FUSE_KERNEL_MINOR_VERSION,
                                           .max_readahead = offer.max_readahead,
                                           .flags = offer.flags & kWanted,
                                           .max_background = 4 * State::kSlots,
                                           .congestion_threshold = 3 * State::kSlots,
                                           .max_write = kLargestFuseTransfer,
                                           .max_pages = kLargestFuseTransfer / 4096});
}

// The answer is valid for no time at all, so the kernel never shows the size from before a resize
// or a rollback.
void Node::describe(Slot& slot) const {
  const Attributes& own = state_.attributes;
  // Few blocks make cp and tar look for holes. With none, tar would take it for one hole.
  const fuse_attr attributes{.ino = FUSE_ROOT_ID,
                             .size = device_.size(),
                             .blocks = 1,
                             .atime = own.time,
                             .mtime = own.time,
                             .ctime = own.time,
                             .mode = own.mode,
                             .nlink = 1,
                             .uid = own.uid,
                             .gid = own.gid,
                             .blksize = block::kBlockBytes};
  channel_.answer_with(slot, fuse_attr_out{.attr = attributes});
}

// The kernel has checked the caller's right to do this.
void Node::change_attributes(Slot& slot) {
  const auto wanted = slot.arguments_as<fuse_setattr_in>();
  if ((wanted.valid & FATTR_SIZE) != 0 && wanted.size != device_.size()) {
    channel_.answer(slot, EPERM);
    return;
  }
  Attributes& own = state_.attributes;
  if ((wanted.valid & FATTR_MODE) != 0) own.mode = S_IFREG | (wanted.mode & 0666U);
  if ((wanted.valid & FATTR_UID) != 0) own.uid = wanted.uid;
  if ((wanted.valid & FATTR_GID) != 0) own.gid = wanted.gid;
  describe(slot);
}

void Node::open(Slot& slot) {
  if (device_.read_only() && (slot.arguments_as<fuse_open_in>().flags & O_ACCMODE) != O_RDONLY) {
    channel_.answer(slot, EROFS);
    return;
  }
  count_handle(slot, +1);
  // With no cache above us, a write that has returned is in the next snapshot, and a rollback
  // leaves nothing stale. What is read-only never changes, and those who map it share its pages.
  const std::uint32_t caching =
      device_.read_only() ? FOPEN_KEEP_CACHE : FOPEN_DIRECT_IO | FOPEN_PARALLEL_DIRECT_WRITES;
  channel_.answer_with(
      slot, fuse_open_out{.fh = state_.generation, .open_flags = caching | FOPEN_NOFLUSH});
}

void Node::count_handle(const Slot& slot, int change) {
  const auto request = static_cast<std::uint32_t>(slot.header.unique);
  if (state_.handles.changed_by == request) return;
  std::atomic_ref{state_.handles}.store({state_.handles.open + change, request});
}

}  // namespace lamella::transport::fuse
