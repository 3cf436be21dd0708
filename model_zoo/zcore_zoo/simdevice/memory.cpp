// The device's allocator, with its capacity and counters, and the allocator of pinned host memory.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <thread>

#include "sim.h"

namespace sim {
namespace {

using SharedBlock = std::shared_ptr<Block>;
constexpr int64_t kUnlimited = INT64_MAX;

// One device's memory.
struct Account {
  int64_t allowed = kUnlimited;  // the process's own limit on what the allocator reserves
  int64_t outside = 0;           // what is taken without the allocator
  c10::CachingAllocator::Stat bytes, reserved, rounding, allocations;

  std::array<c10::CachingAllocator::Stat*, 4> statistics() { return {&bytes, &reserved, &rounding, &allocations}; }
};

struct Ledger {
  std::mutex mutex;
  int64_t capacity = kUnlimited;  // of each device
  int64_t segment = 1;
  int64_t communicator = 0;
  int64_t moved = 0;
  double link_seconds = 0;  // for each byte
  std::array<Account, kMostDevices> accounts;
  std::map<const char*, size_t> pinned;

  Account& of(c10::DeviceIndex device) {
    TORCH_CHECK(device < setup.devices, "there is no device sim:", int(device));
    return accounts[device < 0 ? current_device().index() : device];
  }
};
Ledger& ledger = *new Ledger;  // never destroyed: tensors outlive static destructors

void free_device(void* context) {
  const std::unique_ptr<SharedBlock> owner(static_cast<SharedBlock*>(context));
  Block& block = **owner;
  if (owner->use_count() > 1) retire(block);
  const std::lock_guard lock(ledger.mutex);
  auto& account = ledger.of(block.device);
  account.bytes.decrease(block.size);
  account.reserved.decrease(block.reserved);
  account.rounding.decrease(block.reserved - block.size);
  account.allocations.decrease(1);
}

// A pinned block is never retired, because torch's host allocators hold one back until its copies are done.
void free_pinned(void* context) {
  const std::unique_ptr<SharedBlock> owner(static_cast<SharedBlock*>(context));
  const std::lock_guard lock(ledger.mutex);
  ledger.pinned.erase(static_cast<const char*>((*owner)->data));
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    const auto device = current_device();
    if (size == 0) return {nullptr, device};
    const std::lock_guard lock(ledger.mutex);
    auto& account = ledger.of(device.index());
    const int64_t limit = std::min(ledger.capacity - account.outside, account.allowed);
    const int64_t reserved = (size + ledger.segment - 1) / ledger.segment * ledger.segment;
    TORCH_CHECK_WITH(OutOfMemoryError, reserved <= limit - account.reserved.current, "sim out of memory: asked for ",
                     size, " bytes with ", account.reserved.current, " of ", limit, " in use");
    auto block = std::make_shared<Block>(size, device.index());
    block->reserved = reserved;
    block->streams.insert(current_stream());
    account.bytes.increase(size);
    account.reserved.increase(reserved);
    account.rounding.increase(reserved - size);
    account.allocations.increase(1);
    return {block->data, new SharedBlock(block), free_device, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    drain(current_stream());
    std::memcpy(to, from, size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}  // nothing is cached
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override { record_stream(pointer, stream); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const std::lock_guard lock(ledger.mutex);
    const auto& account = ledger.of(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
    constexpr auto all = size_t(c10::CachingAllocator::StatType::AGGREGATE);
    for (auto* bytes : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes})
      (*bytes)[all] = account.bytes;
    stats.reserved_bytes[all] = account.reserved;
    stats.inactive_split_bytes[all] = account.rounding;
    stats.allocation[all] = account.allocations;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    const std::lock_guard lock(ledger.mutex);
    for (auto* statistic : ledger.of(device).statistics()) statistic->reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    const std::lock_guard lock(ledger.mutex);
    for (auto* statistic : ledger.of(device).statistics()) statistic->reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const std::lock_guard lock(ledger.mutex);
    const auto& account = ledger.of(device);
    const int64_t physical = int64_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    const int64_t total = ledger.capacity == kUnlimited ? physical : ledger.capacity;
    return {std::max<int64_t>(total - account.outside - account.reserved.current, 0), total};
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

void set_allowed(int64_t device, std::optional<int64_t> bytes) {
  const std::lock_guard lock(ledger.mutex);
  ledger.of(device).allowed = bytes.value_or(kUnlimited);
}

void set_link_rate(std::optional<int64_t> bytes_per_second) {
  const std::lock_guard lock(ledger.mutex);
  ledger.link_seconds = bytes_per_second ? 1.0 / *bytes_per_second : 0;
}

void set_overheads(int64_t segment, int64_t communicator) {
  const std::lock_guard lock(ledger.mutex);
  ledger.segment = segment;
  ledger.communicator = communicator;
}

}  // namespace

int64_t communicator_bytes() {
  const std::lock_guard lock(ledger.mutex);
  return ledger.communicator;
}

// As with a library's own call to the driver, the error is not an OutOfMemoryError, and nothing is freed to avoid it.
void occupy(c10::DeviceIndex device, int64_t bytes) {
  const std::lock_guard lock(ledger.mutex);
  auto& account = ledger.of(device);
  const int64_t free = ledger.capacity - account.outside - account.reserved.current;
  TORCH_CHECK(bytes <= std::max<int64_t>(free, 0), "sim: ", bytes, " bytes cannot be taken outside the allocator, as ",
              free, " are free");
  account.outside = std::max<int64_t>(account.outside + bytes, 0);
}

int64_t add_moved(int64_t bytes) {
  const std::lock_guard lock(ledger.mutex);
  return ledger.moved += bytes;
}

void take_the_links_time(int64_t bytes) {
  std::unique_lock lock(ledger.mutex);
  const std::chrono::duration<double> time(bytes * ledger.link_seconds);
  lock.unlock();
  std::this_thread::sleep_for(time);
}

Block::Block(size_t size, c10::DeviceIndex device) : data(c10::alloc_cpu(size)), size(size), device(device) {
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
  if (const auto block = block_of(pointer)) add_stream(*block, number_of(stream));
}

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard on_its_device(storage.device());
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
  m.def("set_link_rate", &set_link_rate);
  m.def("set_overheads", &set_overheads);
  m.def("occupy", [](int64_t bytes) { occupy(current_device().index(), bytes); });
  m.def("moved", [] { return add_moved(0); });
}

}  // namespace sim
