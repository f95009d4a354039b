#include "transport/stream_position.h"

#include <array>
#include <cerrno>
#include <cstring>

namespace lamella::transport {

mmsghdr& StreamPosition::begin(std::span<iovec> parts) noexcept {
  last_.commit({total(), {.msg_hdr = {.msg_iov = parts.data(), .msg_iovlen = parts.size()}}});
  return last_.get().header;
}

ssize_t StreamPosition::receive(int socket, std::span<iovec> parts) noexcept {
  mmsghdr& header = begin(parts);
  int result = ::recvmmsg(socket, &header, 1, MSG_DONTWAIT, nullptr);
  // Unlike recvmsg it reports a reset at once, ahead of the bytes that were sent before it.
  if (result < 0 && errno == ECONNRESET) {
    result = ::recvmmsg(socket, &header, 1, MSG_DONTWAIT, nullptr);
  }
  return result < 0 ? -1 : static_cast<ssize_t>(header.msg_len);
}

ssize_t StreamPosition::send(int socket, std::span<iovec> parts, int descriptor) noexcept {
  mmsghdr& header = begin(parts);
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof descriptor)> control{};
  if (descriptor >= 0) {
    header.msg_hdr.msg_control = control.data();
    header.msg_hdr.msg_controllen = control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header.msg_hdr);
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  const int result = ::sendmmsg(socket, &header, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  return result < 0 ? -1 : static_cast<ssize_t>(header.msg_len);
}

}  // namespace lamella::transport
