// Collectives on device tensors. gloo works on host copies, and the result reaches the device at `work.wait()`.
#include "collectives.h"

#include <algorithm>
#include <cstring>

namespace sim {
namespace {

at::Tensor packed_like(const at::Tensor& tensor) { return tensor.new_empty(tensor.sizes()); }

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
    if (!gloo_->exception()) order_before(kHost, kNoTimeout);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    order_before(kHost, kNoTimeout);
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
      submit(std::move(landing_), stream);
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

// gloo's two threads corrupt the heap if one ends a coalesced all-gather just as the other ends anything:
// both assign the work's name to one string. So each of its tensors gets an all-gather of its own.
class SeparateGathers final : public c10d::Work {
 public:
  explicit SeparateGathers(const torch::jit::Stack& arguments) : c10d::Work(-1, c10d::OpType::ALLGATHER_COALESCED) {
    const auto outputs = arguments[0].toTensorVector(), inputs = arguments[1].toTensorVector();
    const auto group = arguments[2].toCustomClass<c10d::ProcessGroup>();
    TORCH_CHECK(outputs.size() == inputs.size(), "a coalesced all-gather needs one output for each input");
    for (size_t i = 0; i < inputs.size(); ++i) {
      std::vector<std::vector<at::Tensor>> rows{outputs[i].view({group->getSize(), inputs[i].numel()}).unbind()};
      std::vector<at::Tensor> mine{inputs[i].view(-1)};
      works_.push_back(group->allgather(rows, mine));
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    return std::ranges::all_of(works_, [&](const auto& work) { return work->wait(timeout); });
  }
  bool isCompleted() override { return std::ranges::all_of(works_, &c10d::Work::isCompleted); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override {
    for (const auto& work : works_)
      if (const auto error = work->exception()) return error;
    return {};
  }

 private:
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

// A group that was made for the accelerator alone has its gloo backend under the device's name only.
void open_to_host(c10d::ProcessGroup& group) {
  const auto devices = group.getDeviceTypes();
  if (std::ranges::none_of(devices, &c10::Device::is_cpu))
    group.setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::GLOO, group.getBackend(kType));
}

// gloo starts at the call, not from the queue: ranks drain their streams in different orders, and would deadlock.
c10::intrusive_ptr<c10d::Work> start_on_gloo(Collective collective, std::vector<at::Tensor> held,
                                             std::vector<at::Tensor> outputs) {
  drain(current_stream());
  auto work = collective.start();
  if (!work) return work;  // monitored_barrier, which has finished
  Task landing{collective.name(), collective.leases, [collective] { collective.land(); }};
  return c10::make_intrusive<DeferredWork>(std::move(work), std::move(landing), std::move(held), std::move(outputs));
}

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name();
  const auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::DeviceGuard on_its_device(device_of(arguments));
  const HostScope scope;
  ++counts.collectives;

  const size_t group_place = *schema.argumentIndexWithName("process_group");
  const auto group = arguments[group_place].toCustomClass<c10d::ProcessGroup>();
  const auto backend = group->getBackend(kType);
  auto* const queued = dynamic_cast<QueuedBackend*>(backend.get());
  if (!queued) open_to_host(*group);

  HostViews views;
  Collective collective{op};
  std::vector<at::Tensor> outputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool written = name != "c10d::send" && !schema.arguments()[i].name().starts_with("input");
    collective.arguments.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device() == current_device(), "Expected all tensors to be on the same device, but ", name,
                  " got ", tensor.device(), " and ", current_device());
      TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous for ", name);
      const auto memory = views.of(tensor);
      collective.operands.push_back({memory, packed_like(memory), packed_like(memory), written});
      if (written) outputs.push_back(tensor);
      return collective.operands.back().staged;
    }));
  }
  collective.leases = views.leases();
  if (queued) collective.arguments[group_place] = queued->carrier();

  const bool is_message = name == "c10d::send" || name.starts_with("c10d::recv");
  auto work = queued && !is_message ? queued->enqueue(std::move(collective), tensors_in(arguments), outputs)
                                    : start_on_gloo(std::move(collective), tensors_in(arguments), outputs);
  // Each returns its work last, and some their first argument before it.
  if (schema.returns().size() == 2) stack->push_back(arguments[0]);
  if (!schema.returns().empty()) stack->emplace_back(std::move(work));
}

}  // namespace

c10::intrusive_ptr<c10d::Work> Collective::start() const {
  for (const auto& operand : operands) operand.staged.copy_(operand.at_start.copy_(operand.memory));
  if (name() == "c10d::allgather_into_tensor_coalesced_") return c10::make_intrusive<SeparateGathers>(arguments);
  auto results = arguments;
  op.callBoxed(results);
  if (results.empty()) return {};
  return results.back().toCustomClass<c10d::Work>();
}

void Collective::land() const {
  // All are checked before any is written, because an input may be a slice of the output.
  for (const auto& operand : operands) {
    const auto now = operand.memory.contiguous();
    TORCH_CHECK(now.numel() == 0 || !std::memcmp(now.const_data_ptr(), operand.at_start.const_data_ptr(), now.nbytes()),
                "sim: a tensor was overwritten while ", name(), " was using it. Call work.wait() before reusing it.");
  }
  for (const auto& operand : operands)
    if (operand.written) operand.memory.copy_(operand.staged);
}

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
