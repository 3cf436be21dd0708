// Streams and events. The default stream runs its work at once; any other runs it as late as is allowed,
// on the thread that waits for it.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <chrono>
#include <list>

#include "sim.h"

namespace sim {
namespace {

// A polling loop has to end, but one poll must not stand in for a wait.
constexpr int kPollsToFinish = 10;

struct Entry {
  Task task;
  Mark after;  // what another stream has to finish first
};

struct Queue {
  std::list<Entry> entries;
  Clock clock;  // what precedes the end of the queue, its own tasks included
  Ticket done = 0;
  uint64_t last_used = 0;
  int polls = 0;
};

// A thread may ask for the mutex with the GIL in hand, so nothing under the mutex may ask for the GIL.
struct Streams {
  std::mutex mutex;
  std::map<c10::StreamId, Queue> queues;
  uint64_t pushes = 0;
  std::atomic<c10::StreamId> last_id{kDefaultStream};
};
Streams& streams = *new Streams;
thread_local c10::StreamId this_threads_stream = kDefaultStream;

Ticket read(const Clock& clock, c10::StreamId stream) {
  const auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, ticket] : from) into[stream] = std::max(into[stream], ticket);
}

void execute(const Task& task, c10::StreamId stream, Ticket ticket) {
  for (const auto& lease : task.leases)
    TORCH_CHECK(lease.covers(stream, ticket), "sim: ", task.name, " on stream ", stream,
                " uses memory that was freed before it ran. Wait for it before freeing the memory, or, for a device "
                "tensor on a side stream, call tensor.record_stream(stream).");
  const HostScope scope;
  if (task.run) task.run();
}

// Access to the queues, for as long as it lives.
class Locked {
 public:
  Mark end_of(c10::StreamId stream) { return {stream, streams.queues[stream].clock}; }

  bool reached(const Mark& mark) { return streams.queues[mark.stream].done >= read(mark.clock, mark.stream); }

  void push(c10::StreamId stream, Entry entry) {
    auto& queue = streams.queues[stream];
    merge(queue.clock, entry.after.clock);
    ++queue.clock[stream];
    queue.last_used = ++streams.pushes;
    queue.entries.push_back(std::move(entry));
  }

  void run_until(const Mark& mark) {
    auto& queue = streams.queues[mark.stream];
    while (!reached(mark)) {
      run_until(queue.entries.front().after);
      finished_.splice(finished_.end(), queue.entries, queue.entries.begin());
      queue.polls = 0;
      execute(finished_.back().task, mark.stream, ++queue.done);
    }
  }

  bool poll(const Mark& mark, int& polls) {
    if (!reached(mark) && ++polls >= kPollsToFinish) run_until(mark);
    return reached(mark);
  }

 private:
  std::list<Entry> finished_;  // destroyed after the lock is released: dropping a host storage can take the GIL
  std::lock_guard<std::mutex> lock_{streams.mutex};
};

struct Event {
  using Time = std::chrono::steady_clock::time_point;
  Mark mark;
  std::shared_ptr<Time> time;
  int polls = 0;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream wrap(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static Event& unwrap(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "there is no device ", device, ": each process has only ", kDevice);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }

  c10::Stream getStream(c10::Device) const override { return wrap(this_threads_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return wrap(kDefaultStream); }
  c10::Stream getNewStream(c10::Device, int) const override { return wrap(++streams.last_id); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrap(std::exchange(this_threads_stream, stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override { drain(stream.id()); }
  bool queryStream(const c10::Stream& stream) const override {
    Locked locked;
    return locked.poll(locked.end_of(stream.id()), streams.queues[stream.id()].polls);
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    record_stream(pointer, stream);
  }

  // The stream used last goes first, so that a consumer that forgot to wait overtakes its producer.
  void synchronizeDevice(c10::DeviceIndex) const override {
    Locked locked;
    std::map<uint64_t, c10::StreamId, std::greater<>> newest_first;
    for (const auto& [stream, queue] : streams.queues) newest_first[queue.last_used] = stream;
    for (const auto& [_, stream] : newest_first) locked.run_until(locked.end_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    const auto time = std::make_shared<Event::Time>(std::chrono::steady_clock::now());
    Locked locked;
    if (!locked.reached(locked.end_of(stream.id())))
      locked.push(stream.id(), {{"an event", {}, [time] { *time = std::chrono::steady_clock::now(); }}, {}});
    if (!*event) *event = new Event;
    unwrap(*event) = {locked.end_of(stream.id()), time};
  }
  void block(void* event, const c10::Stream& stream) const override { wait_for(mark_of(event), stream.id()); }
  void synchronizeEvent(void* event) const override { wait_for(mark_of(event), kDefaultStream); }
  bool queryEvent(void* event) const override { return Locked().poll(unwrap(event).mark, unwrap(event).polls); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const Locked locked;
    return std::chrono::duration<double, std::milli>(*unwrap(end).time - *unwrap(start).time).count();
  }
  static Mark mark_of(void* event) {
    const Locked locked;
    return unwrap(event).mark;
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

Lease::Lease(const c10::Storage& storage) : block(block_of(storage.data_ptr())), data(storage.data()) {
  if (!block) foreign = storage;
}

bool Lease::covers(c10::StreamId stream, Ticket ticket) const {
  if (!block) return foreign.data() == data;
  return !block->freed || (stream != kDefaultStream && ticket <= read(block->before_reuse, stream));
}

c10::StreamId current_stream() { return this_threads_stream; }

void submit(Task task) {
  if (this_threads_stream == kDefaultStream) return run_now(task);
  Locked().push(this_threads_stream, {std::move(task), {}});
}

void run_now(const Task& task) { execute(task, kDefaultStream, 0); }

Mark mark(c10::StreamId stream) { return Locked().end_of(stream); }

void wait_for(const Mark& mark, c10::StreamId waiter) {
  Locked locked;
  if (waiter == kDefaultStream)
    locked.run_until(mark);
  else if (!locked.reached(mark))
    locked.push(waiter, {{}, mark});
}

void drain(c10::StreamId stream) {
  if (stream != kDefaultStream) wait_for(mark(stream), kDefaultStream);
}

void add_stream(Block& block, c10::StreamId stream) {
  const Locked locked;
  block.streams.insert(stream);
}

void retire(Block& block) {
  Locked locked;
  for (const auto stream : block.streams) merge(block.before_reuse, locked.end_of(stream).clock);
  block.freed = true;
}

}  // namespace sim
