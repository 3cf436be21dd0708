// Streams and events. A stream runs its work as late as is allowed, on the thread that waits for it.
// Unless the device is strict, a default stream runs it at once.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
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
  c10::DeviceIndex device = 0;
};

// A thread may ask for the mutex with the GIL in hand, so nothing under the mutex may ask for the GIL.
struct Streams {
  std::mutex mutex;
  std::map<c10::StreamId, Queue> queues;
  uint64_t pushes = 0;
  c10::StreamId last_id = 0;
  std::list<Entry> finished;  // dropping a host storage can take the GIL, so these wait for a thread that may
};
Streams& streams = *new Streams;
thread_local c10::DeviceIndex this_threads_device = 0;
thread_local std::array<c10::StreamId, kMostDevices> this_threads_streams{};  // torch's ids, with 0 for the default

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
  explicit Locked(bool may_take_the_gil = true) : may_take_the_gil_(may_take_the_gil) {}
  ~Locked() {
    std::list<Entry> finished;
    if (may_take_the_gil_) finished.swap(streams.finished);
    lock_.unlock();
  }

  Mark end_of(c10::StreamId stream) { return {stream, streams.queues[stream].clock}; }

  bool reached(const Mark& mark) { return streams.queues[mark.stream].done >= read(mark.clock, mark.stream); }

  void push(c10::StreamId stream, Entry entry) {
    auto& queue = streams.queues[stream];
    if (stream <= 0) queue.device = -stream;
    merge(queue.clock, entry.after.clock);
    ++queue.clock[stream];
    queue.last_used = ++streams.pushes;
    queue.entries.push_back(std::move(entry));
  }

  // Other threads use the queues while this one waits for the network. If it may not wait, it stops there.
  bool run_until(const Mark mark, bool may_wait = true) {
    auto& queue = streams.queues[mark.stream];
    while (!reached(mark)) {
      const Entry& next = queue.entries.front();
      const auto network = next.task.after_network;
      if (!reached(next.after)) {
        if (!run_until(next.after, may_wait)) return false;
      } else if (network.valid() && network.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
        if (!may_wait) return false;
        lock_.unlock();
        network.wait();
        lock_.lock();
      } else {
        streams.finished.splice(streams.finished.end(), queue.entries, queue.entries.begin());
        queue.polls = 0;
        execute(next.task, mark.stream, ++queue.done);
      }
    }
    return true;
  }

  bool poll(const Mark& mark, int& polls) {
    return reached(mark) || (++polls >= kPollsToFinish && run_until(mark, /*may_wait=*/false));
  }

 private:
  const bool may_take_the_gil_;
  std::unique_lock<std::mutex> lock_{streams.mutex};
};

struct Event {
  using Time = std::chrono::steady_clock::time_point;
  Mark mark;
  std::shared_ptr<Time> time;
  int polls = 0;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::DeviceIndex index_of(c10::Device device) {
    TORCH_CHECK(device.index() < setup.devices, "there is no device ", device, ": this process sees ",
                int(setup.devices), ", numbered from 0");
    return device.has_index() ? device.index() : this_threads_device;
  }
  static c10::Stream wrap(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kType, index_of(device)}, id);
  }
  static Event& unwrap(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return setup.devices; }
  c10::Device getDevice() const override { return current_device(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) this_threads_device = device.index();
  }
  void setDevice(c10::Device device) const override { this_threads_device = index_of(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(this_threads_device, index_of(device))};
  }

  c10::Stream getStream(c10::Device device) const override {
    return wrap(device, this_threads_streams[index_of(device)]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return wrap(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return wrap(device, new_stream(device)); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrap(stream.device(), std::exchange(this_threads_streams[index_of(stream.device())], stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    ++counts.waits;
    drain(number_of(stream));
  }
  bool queryStream(const c10::Stream& stream) const override {
    Locked locked;
    return locked.poll(locked.end_of(number_of(stream)), streams.queues[number_of(stream)].polls);
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    record_stream(pointer, stream);
  }

  // The stream used last goes first, so that a consumer that forgot to wait overtakes its producer.
  void synchronizeDevice(c10::DeviceIndex device) const override {
    ++counts.waits;
    Locked locked;
    std::map<uint64_t, Mark, std::greater<>> newest_first;
    for (const auto& [stream, queue] : streams.queues)
      if (queue.device == index_of({kType, device})) newest_first[queue.last_used] = locked.end_of(stream);
    for (const auto& [_, end] : newest_first) locked.run_until(end);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex first, c10::EventFlag) const override {
    TORCH_CHECK(first < 0 || first == stream.device_index(), "Event device index ", int(first),
                " does not match recording stream's device index ", int(stream.device_index()), ".");
    const auto time = std::make_shared<Event::Time>(std::chrono::steady_clock::now());
    const auto number = number_of(stream);
    Locked locked;
    if (!locked.reached(locked.end_of(number)))
      locked.push(number, {{"an event", {}, [time] { *time = std::chrono::steady_clock::now(); }}, {}});
    if (!*event) *event = new Event;
    unwrap(*event) = {locked.end_of(number), time};
  }
  void block(void* event, const c10::Stream& stream) const override { wait_for(mark_of(event), number_of(stream)); }
  void synchronizeEvent(void* event) const override {
    ++counts.waits;
    wait_for(mark_of(event), kHost);
  }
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
  return !block->freed || (stream != kHost && ticket <= read(block->before_reuse, stream));
}

c10::Device current_device() { return {kType, this_threads_device}; }

c10::StreamId number_of(const c10::Stream& stream) { return stream.id() ? stream.id() : -stream.device_index(); }

c10::StreamId current_stream() { return number_of(Guard().getStream(current_device())); }

c10::StreamId new_stream(c10::Device device) {
  const Locked locked;
  streams.queues[++streams.last_id].device = Guard::index_of(device);
  return streams.last_id;
}

bool runs_at_once(c10::StreamId stream) { return stream == kHost || (stream <= 0 && !setup.strict); }

void submit(Task task, c10::StreamId stream) {
  if (runs_at_once(stream)) return execute(task, kHost, 0);
  Locked().push(stream, {std::move(task), {}});
}

Mark mark(c10::StreamId stream) { return Locked().end_of(stream); }

void wait_for(const Mark& mark, c10::StreamId waiter) {
  Locked locked;
  if (runs_at_once(waiter))
    locked.run_until(mark);
  else if (!locked.reached(mark))
    locked.push(waiter, {{}, mark});
}

void wait_without_python(const Mark& mark) { Locked(/*may_take_the_gil=*/false).run_until(mark); }

bool has_run_without_waiting(const Mark& mark) { return Locked().run_until(mark, /*may_wait=*/false); }

void drain(c10::StreamId stream) {
  if (!runs_at_once(stream)) wait_for(mark(stream), kHost);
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
