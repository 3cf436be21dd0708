// What torch asks of an accelerator besides operators and streams.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/csrc/autograd/engine.h>

#include "sim.h"

namespace sim {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return setup.devices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device().index(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
  // The host's generators, so that a seeded run draws the same numbers on both.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

// Autograd counts devices once, at the first backward pass of this process or of the one it was forked from.
// If that came before sim, it has no thread for sim and fails an assertion. The remedy is in its protected members.
struct AutogradThread : torch::autograd::Engine {
  static void start() {
    auto& engine = Engine::get_default_engine();
    engine.initialize_device_threads_pool();
    if ((engine.*&AutogradThread::device_ready_queues_).empty()) (engine.*&AutogradThread::start_device_threads)();
  }
};

void set_up(int64_t devices, bool strict) { setup = {c10::DeviceIndex(devices), strict}; }

std::vector<int64_t> read_counts() {
  return {counts.operators, counts.blocking_copies, counts.waits, counts.collectives};
}

}  // namespace

TORCH_LIBRARY(sim, m) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("set_up", &set_up);
  m.def("counts", &read_counts);
  m.def("start_autograd_thread", &AutogradThread::start);
}

}  // namespace sim
