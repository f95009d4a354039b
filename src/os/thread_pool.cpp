#include "os/thread_pool.h"

#include <system_error>

namespace lamella::os {

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock{mutex_};
    closing_ = true;
  }
  ready_.notify_all();
}

void ThreadPool::offload(Task work, Task done) {
  bool short_handed = false;
  {
    const std::scoped_lock lock{mutex_};
    jobs_.push_back({std::move(work), std::move(done)});
    short_handed = jobs_.size() > idle_;
  }
  ready_.notify_one();
  if (!short_handed || threads_.size() == most_threads_) return;
  try {
    threads_.emplace_back([this] { serve(); });
  } catch (const std::system_error&) {
    if (threads_.empty()) throw;  // Otherwise the job merely waits its turn.
  }
}

void ThreadPool::serve() {
  for (;;) {
    Job job;
    {
      std::unique_lock lock{mutex_};
      ++idle_;
      ready_.wait(lock, [this] { return closing_ || !jobs_.empty(); });
      --idle_;
      if (jobs_.empty()) return;
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    job.work();
    job.work = nullptr;  // What it captured may be slow to release, so do that here.
    home_.post(std::move(job.done));
  }
}

}  // namespace lamella::os
