#include "block/syncer.h"

namespace lamella::block {
namespace {

// How much of a sealed layer goes to the device at a time, beside a busy guest and an idle one.
constexpr BlockIndex kBusySliceBlocks = blocks_for(std::uint64_t{4} << 20);
constexpr BlockIndex kIdleSliceBlocks = blocks_for(std::uint64_t{128} << 20);
constexpr std::chrono::microseconds kLongestRest{20'000};

// The range from `first` that holds this many data blocks. Empty if there are not that many.
Extent next_slice(const StateTree& tree, BlockIndex first, BlockIndex data_blocks) {
  for (BlockIndex at = first; at < kMostBlocks;) {
    const bool is_data = tree.run_at(at, at + 1).state == BlockState::data;
    const Extent run =
        tree.run_at(at, is_data ? std::min(at + data_blocks, kMostBlocks) : kMostBlocks);
    if (is_data) data_blocks -= run.count();
    if (data_blocks == 0) return {first, run.end};
    at = run.end;
  }
  return {};
}

}  // namespace

void Syncer::flush(Request& request) {
  waiting_.push_back(&request);
  hurry_ = true;
  advance();
}

void Syncer::seal(std::function<void(IoStatus)> done) {
  awaiting_seal_.push_back(std::move(done));
  advance();
}

void Syncer::advance() {
  if (!busy_) {
    const bool failed = failure_ != 0;
    if (!failed && stack_.open.size() > 1) {
      start_seal();
    } else if (!failed && !waiting_.empty() && stack_.open.back()->dirty()) {
      start_flush();
    } else if (!waiting_.empty()) {
      for (Request* request : std::exchange(waiting_, {})) {
        request->finish(failed ? IoStatus::io_error : IoStatus::ok);
      }
    }
  }
  // Last, because these may call the disk.
  if (failure_ == 0 && stack_.open.size() > 1) return;
  const IoStatus status = stack_.open.size() > 1 ? IoStatus::io_error : IoStatus::ok;
  for (const auto& done : std::exchange(awaiting_seal_, {})) done(status);
}

void Syncer::start_flush() {
  busy_ = true;
  // A flush that arrives from now on may have writes before it that this sync misses.
  flushing_.swap(waiting_);
  LiveLayer* layer = stack_.open.back().get();
  capture_ = layer->capture();
  windows_.forget_dirty_pages();
  scheduler_.offload([this, layer] { outcome_ = layer->persist(capture_); },
                     [this] {
                       busy_ = false;
                       failure_ = outcome_;
                       capture_ = {};
                       for (Request* request : flushing_) {
                         request->finish(failure_ == 0 ? IoStatus::ok : IoStatus::io_error);
                       }
                       flushing_.clear();
                       advance();
                     });
}

void Syncer::start_seal() {
  busy_ = true;
  hurry_ = !waiting_.empty();
  LiveLayer* layer = stack_.open.front().get();
  unmapping_ = windows_.release(*layer);
  scheduler_.offload(
      [this, layer] {
        // Unmapped pages are cleaned without interrupting the home thread to protect each one.
        unmapping_.clear();
        outcome_ = write_back_gently(*layer);
        if (outcome_ == 0) {
          outcome_ = layer->seal();
        } else {
          layer->distrust();
        }
      },
      [this] {
        busy_ = false;
        failure_ = outcome_;
        if (failure_ == 0) on_sealed_();
        advance();
      });
}

// One sync of a large backlog fills the device's queue, and the guest's reads wait behind all of
// it.
int Syncer::write_back_gently(const LiveLayer& layer) {
  for (BlockIndex at = 0; !hurry_;) {
    const bool guest_is_busy = active_.exchange(false);
    const Extent slice =
        next_slice(layer.tree(), at, guest_is_busy ? kBusySliceBlocks : kIdleSliceBlocks);
    if (slice.count() == 0) break;

    const auto began = std::chrono::steady_clock::now();
    if (const int cause = layer.data->write_back(start_of(slice.first), start_of(slice.count()))) {
      return cause;
    }
    const auto took = std::chrono::duration_cast<std::chrono::microseconds>(
        std::chrono::steady_clock::now() - began);
    // In proportion, so that slices that were clean already cost nothing.
    if (guest_is_busy && !hurry_) scheduler_.rest(std::min(took, kLongestRest));
    at = slice.end;
  }
  return 0;
}

}  // namespace lamella::block
