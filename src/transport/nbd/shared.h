#pragma once
#include "transport/nbd/buffer_pool.h"
#include "transport/nbd/record_table.h"
#include "transport/nbd/state.h"
#include "transport/server.h"

namespace lamella::transport::nbd {

// What all connections of a server use.
struct Shared {
  const Endpoint& endpoint;
  State& state;
  // The device for requests that an earlier server had received.
  block::Device& replays;
  RecordTable records{endpoint.state_file, state.records_end};
  BufferPool pool{endpoint.state_file};
  // Some connection is due for advance().
  bool has_work = false;
};

}  // namespace lamella::transport::nbd
