// `torch.autocast("sim")`, with CUDA's lists of operators. The kernels are boxed, as torch's templates compile slowly.
#include <ATen/autocast_mode.h>

#include "sim.h"

namespace sim {
namespace {

using at::autocast::CastPolicy;

template <CastPolicy policy>
void run_cast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const auto& declared = op.schema().arguments();
  auto* const arguments = stack->data() + stack->size() - declared.size();

  if constexpr (policy == CastPolicy::fp32_set_opt_dtype) {
    if (at::autocast::is_eligible(arguments[0].toTensor(), kType))
      for (size_t i = 0; i < declared.size(); ++i)
        if (declared[i].name() == "dtype" && arguments[i].isNone()) arguments[i] = at::kFloat;
  } else {
    auto dtype = policy == CastPolicy::fp32 ? at::kFloat : at::autocast::get_autocast_dtype(kType);
    if constexpr (policy == CastPolicy::promote)
      for (const auto& tensor : tensors_in({arguments, declared.size()}))
        dtype = at::autocast::prioritize(dtype, tensor, kType);
    const auto cast = [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); };
    for (size_t i = 0; i < declared.size(); ++i) arguments[i] = map_tensors(arguments[i], cast);
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define SIM_CAST(policy, op, ...) \
  m.impl(#op __VA_OPT__("." #__VA_ARGS__), torch::CppFunction::makeFromBoxedFunction<&run_cast<CastPolicy::policy>>());
#define SIM_LOWER(...) SIM_CAST(lower_precision_fp, __VA_ARGS__)
#define SIM_FP32(...) SIM_CAST(fp32, __VA_ARGS__)
#define SIM_FP32_RESULT(...) SIM_CAST(fp32_set_opt_dtype, __VA_ARGS__)
#define SIM_PROMOTE(...) SIM_CAST(promote, __VA_ARGS__)
  AT_FORALL_LOWER_PRECISION_FP(SIM_LOWER)
  AT_FORALL_FP32(SIM_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(SIM_FP32_RESULT)
  AT_FORALL_PROMOTE(SIM_PROMOTE)
}

}  // namespace sim
