// Operators that read a weight's memory directly, as hand-written kernels do. They never reach Python's dispatch.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace {

at::Tensor raw_scale(const at::Tensor& x, const at::Tensor& weight) {
  auto copy = at::empty(weight.sizes(), at::kFloat);
  std::copy_n(weight.data_ptr<float>(), weight.numel(), copy.data_ptr<float>());
  return x.mul(copy);
}

struct Scale : torch::autograd::Function<Scale> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x, const at::Tensor& weight) {
    context->save_for_backward({x, weight});
    return raw_scale(x, weight);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list grads) {
    const auto saved = context->get_saved_variables();
    return {raw_scale(grads[0], saved[1]), grads[0].mul(saved[0]).sum(0)};
  }
};

}  // namespace

TORCH_LIBRARY(zcore_test, m) {
  m.def("raw_scale", raw_scale);
  m.def("scale", [](const at::Tensor& x, const at::Tensor& weight) { return Scale::apply(x, weight); });
}
