// CPU tensors over the device's memory, which let torch's CPU kernels work on it in place.
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "sim.h"

namespace sim {

HostScope::HostScope()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks) {}

size_t bytes_spanned(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

at::Tensor HostViews::of(const at::Tensor& tensor) {
  for (const auto& pair : pairs_)
    if (pair.original.is_same(tensor)) return pair.view;
  const auto& storage = tensor.storage();
  TORCH_CHECK(tensor.numel() == 0 || (storage.data() && bytes_spanned(tensor) <= storage.nbytes()),
              "sim: use of a tensor whose storage was freed: it spans ", bytes_spanned(tensor),
              " bytes, and the storage has ", storage.data() ? storage.nbytes() : 0);
  auto view = at::detail::make_tensor<c10::TensorImpl>(storage_of(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  pairs_.push_back({tensor, view});
  return view;
}

c10::Storage HostViews::storage_of(const c10::Storage& storage) {
  for (const auto& [original, view] : storages_)
    if (original.is_alias_of(storage)) return view;
  c10::DataPtr pointer(const_cast<void*>(storage.data()), c10::kCPU);
  if (over_ == Over::kZeros) {
    void* zeros = std::calloc(storage.nbytes() + 1, 1);  // calloc, so that the untouched part of a buffer is free
    TORCH_CHECK(zeros, "sim: the host is out of memory");
    pointer = {zeros, zeros, std::free, c10::kCPU};
  }
  // Resizable, because a kernel may grow its `out`; that moves the view and leaves the device's memory alone.
  const c10::Storage view(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(pointer),
                          c10::GetCPUAllocator(), /*resizable=*/true);
  storages_.emplace_back(storage, view);
  return view;
}

std::vector<Lease> HostViews::leases() const {
  std::vector<Lease> leases;
  for (const auto& [original, _] : storages_) leases.emplace_back(original);
  return leases;
}

c10::IValue map_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), replace));
  return list;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (auto& tensor : tensors_in(value.toListRef())) found.push_back(std::move(tensor));
  }
  return found;
}

c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  for (const auto& tensor : tensors_in(arguments))
    if (tensor.is_privateuseone()) return tensor.device();
  for (const auto& argument : arguments)
    if (argument.isDevice() && argument.toDevice().has_index()) return argument.toDevice();
  return current_device();
}

}  // namespace sim
