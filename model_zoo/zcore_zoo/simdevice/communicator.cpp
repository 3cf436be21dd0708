// "simccl", the strict device's backend, which has NCCL's habits.
//
// A call returns at once, and `work.wait()` only orders the current stream. So the host runs ahead, and stands still
// at the next thing that needs a value. A group's collectives run in order, each after what its caller's stream had
// queued. One that a peer never joins holds up its stream, and `shutdown`, until the timeout or an `abort`.
// A thread of each group stands in for the kernels. It waits for a collective's inputs and has gloo do the rest.
#include <condition_variable>
#include <deque>
#include <thread>

#include "collectives.h"

namespace sim {
namespace {

using Steady = std::chrono::steady_clock;

std::atomic<int> unfinished_jobs{0};  // in the whole process

struct Job {
  enum class State { kRunning, kDone, kFailed, kAborted };

  void end(State outcome, std::exception_ptr cause = nullptr) {
    std::call_once(once, [&] {
      state = outcome;
      error = cause;
      --unfinished_jobs;
      ended.set_value();
    });
  }

  // What an aborted collective should have written stays as it was.
  void land() const {
    if (state == State::kFailed) std::rethrow_exception(error);
    if (state == State::kDone) collective.land();
  }

  Collective collective;
  Mark inputs;
  Steady::time_point deadline;
  State state = State::kRunning;
  std::exception_ptr error;
  std::promise<void> ended;
  std::once_flag once;
};

// The thread's side. It outlives an aborted backend, because a wait in gloo cannot be interrupted.
struct Pipeline {
  void run() {
    const HostScope scope;
    std::unique_lock lock(mutex);
    while (changed.wait(lock, [&] { return closed || !jobs.empty(); }), !closed) {
      auto job = jobs.front();
      lock.unlock();
      c10::intrusive_ptr<c10d::Work> work;
      std::exception_ptr error;
      try {
        wait_without_python(job->inputs);
        if ((work = job->collective.start())) work->wait();
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      lock.lock();
      if (error && work) changed.wait_until(lock, job->deadline, [&] { return closed; });  // no kernel sees a peer die
      job->end(error ? Job::State::kFailed : Job::State::kDone, error);
      done.push_back(std::move(job));
      jobs.pop_front();
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Job>> jobs;
  std::deque<std::shared_ptr<Job>> done;  // the caller's thread drops these, since that may take the GIL
  bool closed = false;
};

class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(Mark landed, bool blocks, std::vector<at::Tensor> held, std::vector<at::Tensor> outputs)
      : landed_(std::move(landed)),
        blocks_(blocks),
        device_(current_device()),
        held_(std::move(held)),
        outputs_(std::move(outputs)) {}

  // NCCL keeps the tensors of a collective that nobody waits for until it has finished.
  ~QueuedWork() override {
    if (waited_) return;
    for (const auto& tensor : held_)
      if (const auto block = block_of(tensor.storage().data_ptr())) add_stream(*block, landed_.stream);
  }

  bool wait(std::chrono::milliseconds) override {
    const c10::DeviceGuard on_its_device(device_);
    counts.waits += blocks_;
    wait_for(landed_, blocks_ ? kHost : current_stream());
    return waited_ = true;
  }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  bool isCompleted() override { return has_run_without_waiting(landed_); }
  std::vector<at::Tensor> result() override { return outputs_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait_for(landed_, kHost);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  const Mark landed_;
  const bool blocks_;  // the host too, as a barrier does
  const c10::Device device_;
  const std::vector<at::Tensor> held_, outputs_;
  bool waited_ = false;
};

class Communicator final : public QueuedBackend {
 public:
  Communicator(c10::intrusive_ptr<c10d::ProcessGroup> carrier, double timeout, std::string refusal)
      : QueuedBackend(carrier->getRank(), carrier->getSize()),
        carrier_(std::move(carrier)),
        timeout_(int64_t(1000 * timeout)),
        refusal_(std::move(refusal)) {}
  ~Communicator() override { close(); }

  const std::string getBackendName() const override { return "simccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  c10::intrusive_ptr<c10d::ProcessGroup> carrier() override { return carrier_; }

  c10::intrusive_ptr<c10d::Work> enqueue(Collective collective, std::vector<at::Tensor> held,
                                         std::vector<at::Tensor> outputs) override {
    const std::lock_guard one_caller(calling_);
    ++issued_;
    connect();
    const bool blocks = collective.name() == "c10d::barrier";
    wait_for(mark(current_stream()), stream_);
    const std::shared_ptr<Job> job(new Job{std::move(collective), mark(stream_), Steady::now() + timeout_});
    submit({job->collective.name(), job->collective.leases, [job] { job->land(); }, job->ended.get_future()}, stream_);

    std::deque<std::shared_ptr<Job>> done;
    const std::lock_guard lock(pipeline_->mutex);
    done.swap(pipeline_->done);
    ++unfinished_jobs;
    pipeline_->jobs.push_back(job);
    pipeline_->changed.notify_all();
    return c10::make_intrusive<QueuedWork>(mark(stream_), blocks, std::move(held), std::move(outputs));
  }

  void shutdown() override {
    std::unique_lock lock(pipeline_->mutex);
    pipeline_->changed.wait(lock, [&] { return pipeline_->closed || pipeline_->jobs.empty(); });
    lock.unlock();
    close();
  }

  // Freeing its memory waits for the kernels of all other communicators.
  void abort() override {
    close();
    while (unfinished_jobs > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

 private:
  void close() {
    std::unique_lock lock(pipeline_->mutex);
    if (std::exchange(pipeline_->closed, true)) return;
    for (const auto& job : pipeline_->jobs) job->end(Job::State::kAborted);
    const bool busy = !pipeline_->jobs.empty();
    pipeline_->changed.notify_all();
    lock.unlock();
    if (!thread_.joinable()) return;
    if (busy) new std::shared_ptr(pipeline_);  // never freed, so that the thread does not drop tensors at the exit
    busy ? thread_.detach() : thread_.join();
    occupy(device_, -memory_);
  }

  // As in NCCL, the first collective makes the communicator, on its own device.
  void connect() {
    TORCH_CHECK_WITH(DistBackendError, !pipeline_->closed, "simccl: the communicator was aborted");
    TORCH_CHECK_WITH(DistBackendError, refusal_.empty(), refusal_);
    if (!thread_.joinable()) {
      occupy(device_ = current_device().index(), memory_ = communicator_bytes());
      stream_ = new_stream(current_device());
      thread_ = std::thread([pipeline = pipeline_] { pipeline->run(); });
    }
    TORCH_CHECK_WITH(DistBackendError, current_device().index() == device_, "simccl: this group works on sim:",
                     int(device_), ", and got a tensor on ", current_device());
  }

  const c10::intrusive_ptr<c10d::ProcessGroup> carrier_;
  const std::chrono::milliseconds timeout_;
  const std::string refusal_;
  const std::shared_ptr<Pipeline> pipeline_ = std::make_shared<Pipeline>();
  std::mutex calling_;
  std::atomic<uint64_t> issued_{0};
  std::thread thread_;
  c10::StreamId stream_ = kHost;
  c10::DeviceIndex device_ = -1;
  int64_t memory_ = 0;
};

// Python cannot be handed a backend directly, but it can take one out of a group.
void add_communicator(c10::intrusive_ptr<c10d::ProcessGroup> to, c10::intrusive_ptr<c10d::ProcessGroup> carrier,
                      double timeout, std::string refusal) {
  const auto backend = c10::make_intrusive<Communicator>(std::move(carrier), timeout, std::move(refusal));
  to->setBackend(kType, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sim, m) { m.def("add_communicator", &add_communicator); }

}  // namespace sim
