// The device's allocator, with its capacity and counters, and the allocator of pinned host memory.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <cstring>

#include "sim.h"

namespace sim {
namespace {

using SharedBlock = std::shared_ptr<Block>;
constexpr int64_t kUnlimited = INT64_MAX;

struct Ledger {
  std::mutex mutex;
  int64_t capacity = kUnlimited;
  int64_t allowed = kUnlimited;  // the process's own limit
  int64_t moved = 0;
  c10::CachingAllocator::Stat bytes, allocations;
  std::map<const char*, size_t> pinned;
};
Ledger& ledger = *new Ledger;  // never destroyed: tensors outlive static destructors

void free_device(void* context) {
  const std::unique_ptr<SharedBlock> owner(static_cast<SharedBlock*>(context));
  if (owner->use_count() > 1) retire(**owner);
  const std::lock_guard lock(ledger.mutex);
  ledger.bytes.decrease((*owner)->size);
  ledger.allocations.decrease(1);
}

// A pinned block is never retired, because torch's host allocators hold one back until its copies are done.
void free_pinned(void* context) {
  const std::unique_ptr<SharedBlock> owner(static_cast<SharedBlock*>(context));
  const std::lock_guard lock(ledger.mutex);
  ledger.pinned.erase(static_cast<const char*>((*owner)->data));
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, kDevice};
    const std::lock_guard lock(ledger.mutex);
    const int64_t limit = std::min(ledger.capacity, ledger.allowed);
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(size) <= limit - ledger.bytes.current,
                     "sim out of memory: asked for ", size, " bytes with ", ledger.bytes.current, " of ", limit,
                     " in use");
    auto block = std::make_shared<Block>(size);
    block->streams.insert(current_stream());
    ledger.bytes.increase(size);
    ledger.allocations.increase(1);
    return {block->data, new SharedBlock(block), free_device, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    drain(current_stream());
    std::memcpy(to, from, size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}  // nothing is cached
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override { record_stream(pointer, stream); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    const std::lock_guard lock(ledger.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    constexpr auto all = size_t(c10::CachingAllocator::StatType::AGGREGATE);
    for (auto* bytes : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes, &stats.requested_bytes})
      (*bytes)[all] = ledger.bytes;
    stats.allocation[all] = ledger.allocations;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {
    const std::lock_guard lock(ledger.mutex);
    ledger.bytes.reset_accumulated();
    ledger.allocations.reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex) override {
    const std::lock_guard lock(ledger.mutex);
    ledger.bytes.reset_peak();
    ledger.allocations.reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    const std::lock_guard lock(ledger.mutex);
    const int64_t physical = int64_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    const int64_t total = ledger.capacity == kUnlimited ? physical : ledger.capacity;
    return {std::max<int64_t>(total - ledger.bytes.current, 0), total};
  }
};

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, c10::kCPU};
    auto block = std::make_shared<Block>(size);
    const std::lock_guard lock(ledger.mutex);
    ledger.pinned[static_cast<const char*>(block->data)] = size;
    return {block->data, new SharedBlock(block), free_pinned, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool record_event(void* data, void*, c10::Stream) override { return is_pinned(data); }
  // Pinned memory is neither cached nor counted.
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

void set_capacity(std::optional<int64_t> bytes) {
  const std::lock_guard lock(ledger.mutex);
  ledger.capacity = bytes.value_or(kUnlimited);
}

void set_allowed(std::optional<int64_t> bytes) {
  const std::lock_guard lock(ledger.mutex);
  ledger.allowed = bytes.value_or(kUnlimited);
}

}  // namespace

int64_t add_moved(int64_t bytes) {
  const std::lock_guard lock(ledger.mutex);
  return ledger.moved += bytes;
}

Block::Block(size_t size) : data(c10::alloc_cpu(size)), size(size) {
  std::memset(data, 0xFF, size);  // NaN as a float and -1 as an integer, so unwritten memory shows
}

Block::~Block() { c10::free_cpu(data); }

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* data) {
  const auto* address = static_cast<const char*>(data);
  const std::lock_guard lock(ledger.mutex);
  auto found = ledger.pinned.upper_bound(address);
  if (found == ledger.pinned.begin()) return false;
  --found;
  return address < found->first + found->second;
}

SharedBlock block_of(const c10::DataPtr& pointer) {
  const bool ours = pointer.get_deleter() == free_device || pointer.get_deleter() == free_pinned;
  return ours ? *static_cast<SharedBlock*>(pointer.get_context()) : nullptr;
}

void record_stream(const c10::DataPtr& pointer, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kType, "record_stream on a sim tensor needs a sim stream, not ", stream);
  if (const auto block = block_of(pointer)) add_stream(*block, stream.id());
}

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const size_t kept = storage.data() ? std::min(size, storage.nbytes()) : 0;
  // The old memory is freed on return, after the copy from it has taken its place in the stream.
  const c10::Storage old(c10::Storage::use_byte_size_t(), storage.nbytes(),
                         storage.set_data_ptr(device_allocator()->allocate(size)));
  storage.set_nbytes(size);
  if (kept == 0) return;
  const auto copy = [to = storage.mutable_data(), from = old.data(), kept] { std::memcpy(to, from, kept); };
  submit({"resize_", {Lease(old), Lease(storage)}, copy});
}

TORCH_LIBRARY_FRAGMENT(sim, m) {
  c10::SetAllocator(kType, device_allocator());
  at::setHostAllocator(kType, static_cast<at::HostAllocator*>(pinned_allocator()));
  m.def("set_capacity", &set_capacity);
  m.def("set_allowed", &set_allowed);
  m.def("moved", [] { return add_moved(0); });
}

}  // namespace sim
