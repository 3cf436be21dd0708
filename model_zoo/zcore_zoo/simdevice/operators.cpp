// Every operator that computes: it runs its CPU kernel over host views, at once or from a stream's queue.
#include <ATen/EmptyTensor.h>

#include "sim.h"

namespace sim {
namespace {

using torch::jit::Stack;

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// As on CUDA, the host may supply scalars to read, and the indices of `tensor[...]`.
void check_devices(const c10::FunctionSchema& schema, const Stack& arguments, c10::Device device) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& argument = schema.arguments()[i];
    if (arguments[i].isOptionalTensorList() && argument.name() == "indices") continue;
    for (const auto& tensor : tensors_in(arguments[i]))
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && tensor.dim() == 0 && !is_written(argument)),
                  "Expected all tensors to be on the same device, but ", schema.name(), " got ", argument.name(),
                  " on ", tensor.device(), " and others on ", device);
  }
}

// The host's operands are read at the call, whenever the kernel runs.
at::Tensor snapshot(const at::Tensor& tensor) {
  auto copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

Stack on_host(const Stack& arguments, HostViews& views) {
  const auto replace = [&](const at::Tensor& tensor) { return tensor.is_cpu() ? snapshot(tensor) : views.of(tensor); };
  Stack result;
  for (const auto& argument : arguments)
    result.push_back(argument.isDevice() ? c10::Device(c10::kCPU) : map_tensors(argument, replace));
  return result;
}

bool was_reshaped(const HostViews::Pair& pair) {
  return pair.view.sizes() != pair.original.sizes() || pair.view.strides() != pair.original.strides();
}

// Does to an `out` tensor what the kernel did to the shape of its view.
void follow_shape(const HostViews::Pair& pair) {
  if (!was_reshaped(pair)) return;
  const auto& [original, view] = pair;
  if (bytes_spanned(view) > original.storage().nbytes()) resize_storage(original.storage(), bytes_spanned(view));
  original.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
}

at::Tensor allocate_like(const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
                              "sim has only dense tensors: no sparse, nested or quantized ones");
  if (!tensor.is_non_overlapping_and_dense())
    return at::detail::empty_generic(tensor.sizes(), device_allocator(), kKeys, tensor.scalar_type(), std::nullopt);
  return at::detail::empty_strided_generic(tensor.sizes(), tensor.strides(), device_allocator(), kKeys,
                                           tensor.scalar_type());
}

// A kernel's results as device tensors: the operand where it returned one, and otherwise unwritten memory.
Stack on_device(const Stack& results, const HostViews& views) {
  const auto replace = [&](const at::Tensor& tensor) {
    for (const auto& [original, view] : views.pairs())
      if (view.is_same(tensor)) return original;
    return allocate_like(tensor);
  };
  Stack outputs;
  for (const auto& result : results) outputs.push_back(map_tensors(result, replace));
  return outputs;
}

void store(const at::Tensor& to, const at::Tensor& from) {
  if (to.numel() > 0 && (from._is_zerotensor() || to.const_data_ptr() != from.const_data_ptr())) to.copy_(from);
}

Stack run_at_once(const c10::OperatorHandle& op, const Stack& arguments) {
  drain(current_stream());
  HostViews views;
  Stack results = on_host(arguments, views);
  op.callBoxed(results);
  for (const auto& pair : views.pairs()) {
    if (!was_reshaped(pair)) continue;
    follow_shape(pair);
    drain(current_stream());  // growing the storage queued a copy of what it held
    store(HostViews().of(pair.original), pair.view);
  }
  Stack outputs = on_device(results, views);
  const auto to = tensors_in(outputs), from = tensors_in(results);
  for (size_t i = 0; i < to.size(); ++i) store(HostViews().of(to[i]), from[i]);
  return outputs;
}

// Whether the host of a real device would have to wait for the result, as it does for `item` and `nonzero`.
bool host_needs_values(const c10::OperatorHandle& op) {
  const auto& name = op.schema().name();
  if (name == "aten::index") return false;  // under a mask, it has called `nonzero` already
  if (name.find("unique") != std::string::npos) return true;  // not all of them carry a tag
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// Whether the caller can be answered before the operands' values are known.
bool may_be_queued(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto& schema = op.schema();
  if (!schema.name().starts_with("aten::")) return false;  // its kernel may be Python, which a queue cannot run
  if (op.hasTag(at::Tag::dynamic_output_shape) || host_needs_values(op)) return false;
  // Random numbers are drawn in program order, so only a fill that reads nothing can be stored later.
  if (op.hasTag(at::Tag::nondeterministic_seeded))
    return tensors_in(arguments).size() == 1 && is_written(schema.arguments()[0]);
  for (const auto& result : schema.returns())
    if (*result.type() != *c10::TensorType::get() && *result.type() != *c10::ListType::ofTensors()) return false;
  return true;
}

// A rehearsal over zeros gives the outputs' exact shapes, strides and types, which meta kernels do not always do.
// If it fails, running the operator for real raises the error at the call, or shows that only the zeros were wrong.
std::optional<Stack> rehearse(const c10::OperatorHandle& op, const Stack& arguments, HostViews& zeros) {
  Stack results = on_host(arguments, zeros);
  try {
    op.callBoxed(results);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  // Both are signs of a shape that depends on values, as under a boolean mask.
  for (const auto& pair : zeros.pairs())
    if (pair.original.numel() > 0 && pair.original.sizes() != pair.view.sizes()) return std::nullopt;
  for (const auto& tensor : tensors_in(results))
    if (tensor.numel() == 0) return std::nullopt;
  return results;
}

std::optional<Stack> enqueue(const c10::OperatorHandle& op, const Stack& arguments) {
  if (runs_at_once(current_stream()) || !may_be_queued(op, arguments)) return std::nullopt;
  HostViews zeros(HostViews::Over::kZeros);
  const auto rehearsed = rehearse(op, arguments, zeros);
  if (!rehearsed) return std::nullopt;
  for (const auto& pair : zeros.pairs()) follow_shape(pair);
  Stack outputs = on_device(*rehearsed, zeros);

  HostViews views;
  const bool drawn = op.hasTag(at::Tag::nondeterministic_seeded);
  const auto run = [op, drawn, operands = drawn ? *rehearsed : on_host(arguments, views),
                    to = tensors_in(on_host(outputs, views))] {
    Stack results = operands;
    if (!drawn) op.callBoxed(results);
    const auto from = tensors_in(results);
    for (size_t i = 0; i < to.size(); ++i) {
      TORCH_CHECK(from.size() == to.size() && from[i].sizes() == to[i].sizes(), "sim cannot queue ",
                  op.schema().name(), ", whose shape depends on values. Run it on the default stream.");
      store(to[i], from[i]);
    }
  };
  submit({op.schema().name(), views.leases(), run});
  return outputs;
}

void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const c10::DeviceGuard on_its_device(device_of(arguments));
  check_devices(op.schema(), arguments, current_device());
  ++(host_needs_values(op) ? counts.waits : counts.operators);
  const HostScope scope;
  auto outputs = enqueue(op, arguments);
  if (!outputs) outputs = run_at_once(op, arguments);
  stack->insert(stack->end(), outputs->begin(), outputs->end());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>()); }

// For a device that it does not know, torch has no kernel for these, or one that rounds differently from the CPU's,
// or one that makes temporaries where a GPU's makes none.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (auto name : {"convolution", "_convolution", "convolution_backward", "native_layer_norm", "native_group_norm",
                    "silu_backward", "mish_backward"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

}  // namespace sim
