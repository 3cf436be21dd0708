// Collectives on device tensors. gloo works on host copies, and the result reaches the device at `work.wait()`.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <cstring>

#include "sim.h"

namespace sim {
namespace {

struct Operand {
  at::Tensor memory;    // a host view of the device tensor
  at::Tensor at_start;  // what it held when the collective was issued
  at::Tensor staged;    // what gloo reads and writes
  bool written;
};

at::Tensor packed_copy(const at::Tensor& tensor) { return tensor.clone(at::MemoryFormat::Contiguous); }

void land(const std::string& name, const std::vector<Operand>& operands) {
  // All are checked before any is written, because an input may be a slice of the output.
  for (const auto& operand : operands) {
    const auto now = operand.memory.contiguous();
    TORCH_CHECK(now.numel() == 0 || !std::memcmp(now.const_data_ptr(), operand.at_start.const_data_ptr(), now.nbytes()),
                "sim: a tensor was overwritten while ", name, " was using it. Call work.wait() before reusing it.");
  }
  for (const auto& operand : operands)
    if (operand.written) operand.memory.copy_(operand.staged);
}

class DeferredWork final : public c10d::Work {
 public:
  DeferredWork(c10::intrusive_ptr<c10d::Work> gloo, Task landing, std::vector<at::Tensor> held,
               std::vector<at::Tensor> outputs)
      : c10d::Work(-1, gloo->retrieveOpType()),
        gloo_(std::move(gloo)),
        landing_(std::move(landing)),
        held_(std::move(held)),
        outputs_(std::move(outputs)) {}

  bool wait(std::chrono::milliseconds timeout) override { return order_before(current_stream(), timeout); }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  // A caller who is told "completed" may read the result from any stream.
  bool isCompleted() override {
    if (!arrived_ && !gloo_->isCompleted()) return false;
    if (!gloo_->exception()) order_before(kDefaultStream, kNoTimeout);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    order_before(kDefaultStream, kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

  std::vector<at::Tensor> result() override { return outputs_; }
  bool isSuccess() const override { return gloo_->isSuccess(); }
  std::exception_ptr exception() const override { return gloo_->exception(); }
  int sourceRank() const override { return gloo_->sourceRank(); }
  void abort() override { gloo_->abort(); }

 private:
  // The thread waits for the network here, so that no stream's task ever has to.
  bool order_before(c10::StreamId stream, std::chrono::milliseconds timeout) {
    const std::lock_guard lock(waiting_);
    if (!arrived_) {
      const HostScope scope;
      if (!gloo_->wait(timeout)) return false;
      arrived_ = true;
      Task landing = std::move(landing_);
      stream == kDefaultStream ? run_now(landing) : submit(std::move(landing));
      landed_ = mark(stream);
    }
    wait_for(landed_, stream);
    return true;
  }

  const c10::intrusive_ptr<c10d::Work> gloo_;
  Task landing_;
  const std::vector<at::Tensor> held_;  // as with NCCL, the caller may drop its tensors while it has the work
  const std::vector<at::Tensor> outputs_;
  std::mutex waiting_;
  std::atomic<bool> arrived_{false};
  Mark landed_;
};

// A group that was made for the accelerator alone has its gloo backend under the device's name only.
void open_to_host(c10d::ProcessGroup& group) {
  const auto devices = group.getDeviceTypes();
  if (std::ranges::none_of(devices, &c10::Device::is_cpu))
    group.setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::GLOO, group.getBackend(kType));
}

// gloo starts at the call, not from the queue: ranks drain their streams in different orders, and would deadlock.
void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name();
  const auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  const HostScope scope;
  drain(current_stream());

  HostViews views;
  std::vector<Operand> operands;
  std::vector<at::Tensor> outputs;
  torch::jit::Stack call;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& parameter = schema.arguments()[i].name();
    if (parameter == "process_group") open_to_host(*arguments[i].toCustomClass<c10d::ProcessGroup>());
    const bool written = name != "c10d::send" && !parameter.starts_with("input");
    call.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.is_privateuseone(), "Expected all tensors to be on the same device, but ", name, " got ",
                  tensor.device(), " and ", kDevice);
      TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous for ", name);
      const auto memory = views.of(tensor);
      operands.push_back({memory, packed_copy(memory), packed_copy(memory), written});
      if (written) outputs.push_back(tensor);
      return operands.back().staged;
    }));
  }
  op.callBoxed(call);
  if (call.empty()) return;  // monitored_barrier, which has finished

  // Each returns its work last, and some their first argument before it.
  if (call.size() == 2) stack->push_back(arguments[0]);
  Task landing{name, views.leases(), [name, operands] { land(name, operands); }};
  stack->emplace_back(c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<DeferredWork>(
      call.back().toCustomClass<c10d::Work>(), std::move(landing), tensors_in(arguments), std::move(outputs))));
}

}  // namespace

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, m) {
  struct Quiet final : c10::WarningHandler {  // torch warns that its own kernels are replaced
    void process(const c10::Warning&) override {}
  } quiet;
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  for (auto name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "allgather_",
                    "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_", "reduce_scatter_",
                    "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_", "send",
                    "recv_", "recv_any_source_", "barrier", "monitored_barrier_"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
}

}  // namespace sim
