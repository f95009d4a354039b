#pragma once
#include "transport/server.h"
#include "transport/vhost_user/block_request.h"
#include "transport/vhost_user/client_log.h"
#include "transport/vhost_user/guest_memory.h"
#include "transport/vhost_user/inflight.h"
#include "transport/vhost_user/state.h"

namespace lamella::transport::vhost_user {

// What the queues and requests of one connection share.
struct Guest {
  const Endpoint& endpoint;
  ClientLog& log;
  SessionState& state;
  GuestMemory memory{state.memory};
  InflightRegion inflight;
  RequestPool requests;
};

}  // namespace lamella::transport::vhost_user
