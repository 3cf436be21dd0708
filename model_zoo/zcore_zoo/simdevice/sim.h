// What the parts of the simulated device share. Its memory is host memory with a capacity of its own,
// and its operators are torch's CPU kernels, run over host views of that memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys{c10::DispatchKey::PrivateUse1};
constexpr int kMostDevices = 16;

// Streams are numbered over all devices: side streams from 1 up, and the default stream of device `i` is `-i`.
// The host counts as one more stream, which runs its work at once.
constexpr c10::StreamId kHost = INT64_MIN;

// Set once, before any other use.
struct Setup {
  c10::DeviceIndex devices = 1;
  bool strict = false;  // default streams are late too, and a copy from or to pageable memory blocks
};
inline Setup setup;

// What costs time on a real device, for the whole process.
struct Counts {
  std::atomic<int64_t> operators, blocking_copies, waits, collectives;
};
inline Counts counts;

// A stream numbers its tasks from 1. A clock gives, for each stream, the last task that precedes some point.
using Ticket = uint64_t;
using Clock = std::map<c10::StreamId, Ticket>;

// memory.cpp

// One allocation. Queued work shares it with the storage, so the bytes stay mapped after a free that came too early.
struct Block {
  explicit Block(size_t size, c10::DeviceIndex device = -1);
  Block(const Block&) = delete;
  ~Block();

  void* const data;
  const size_t size;
  const c10::DeviceIndex device;
  int64_t reserved = 0;  // its size, rounded up to whole segments
  std::set<c10::StreamId> streams;  // the one that allocated it, and those named to record_stream
  std::atomic<bool> freed{false};
  Clock before_reuse;  // once freed: the work that a caching allocator would let finish first
};

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);
int64_t add_moved(int64_t bytes);  // returns the total
void take_the_links_time(int64_t bytes);
std::shared_ptr<Block> block_of(const c10::DataPtr& pointer);  // null for memory from another allocator
void record_stream(const c10::DataPtr& pointer, c10::Stream stream);
void resize_storage(const c10::Storage& storage, size_t size);
void occupy(c10::DeviceIndex device, int64_t bytes);  // outside the allocator; negative to give them back
int64_t communicator_bytes();

// streams.cpp

// A task's hold on the memory that a storage had when the task was made.
struct Lease {
  explicit Lease(const c10::Storage& storage);
  bool covers(c10::StreamId stream, Ticket ticket) const;

  std::shared_ptr<Block> block;
  c10::Storage foreign;  // in place of a block, for memory from another allocator
  const void* data;
};

struct Task {
  std::string name;
  std::vector<Lease> leases;
  // Runs under the streams' lock, so it touches host views only: the user's tensors can ask for the GIL.
  std::function<void()> run;
  std::shared_future<void> after_network;  // if there is one, the stream stands still until it is ready
};

// A place in a stream's queue.
struct Mark {
  c10::StreamId stream = kHost;
  Clock clock;
};

c10::Device current_device();
c10::StreamId current_stream();  // of the current device
c10::StreamId number_of(const c10::Stream& stream);
c10::StreamId new_stream(c10::Device device);
bool runs_at_once(c10::StreamId stream);
void submit(Task task, c10::StreamId stream = current_stream());
Mark mark(c10::StreamId stream);
void wait_for(const Mark& mark, c10::StreamId waiter);
void wait_without_python(const Mark& mark);  // for a thread that must never ask for the GIL
bool has_run_without_waiting(const Mark& mark);  // runs what it can without the network
void drain(c10::StreamId stream);
void add_stream(Block& block, c10::StreamId stream);
void retire(Block& block);

// host_views.cpp

// Hides the caller's autograd, autocast and dispatch modes from CPU kernels, as a real device's kernels are hidden.
class HostScope {
 public:
  HostScope();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutoGradMode grad_{false};
};

// CPU tensors that stand for the operands of one call, and alias each other as the operands do.
class HostViews {
 public:
  enum class Over { kMemory, kZeros };
  struct Pair {
    at::Tensor original, view;
  };

  explicit HostViews(Over over = Over::kMemory) : over_(over) {}
  at::Tensor of(const at::Tensor& tensor);
  const std::vector<Pair>& pairs() const { return pairs_; }
  std::vector<Lease> leases() const;

 private:
  c10::Storage storage_of(const c10::Storage& storage);

  Over over_;
  std::vector<Pair> pairs_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

size_t bytes_spanned(const at::Tensor& tensor);
// `value` with each defined tensor in it, however deep in lists, replaced.
c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& replace);
std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);
// That of the first device tensor, else the one that is asked for, else the current one.
c10::Device device_of(c10::ArrayRef<c10::IValue> arguments);

}  // namespace sim
