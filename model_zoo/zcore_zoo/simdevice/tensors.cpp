// The operators that a CPU kernel cannot stand in for: those that allocate, alias or move memory.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "sim.h"

namespace sim {
namespace {

c10::Device chosen_device(std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return device.value_or(current_device());
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(chosen_device(device, pinned));
  return at::detail::empty_generic(size, device_allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool> pinned) {
  const c10::DeviceGuard guard(chosen_device(device, pinned));
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys, c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(size);
  const bool same = tensor.sizes() == size;
  // The storage grows first, so that running out of memory leaves the tensor as it was.
  const size_t packed = at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(), tensor.storage_offset());
  const size_t needed = same ? bytes_spanned(tensor) : packed;
  if (c10::multiply_integers(size) > 0 && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  if (!same) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, int64_t offset, c10::IntArrayRef size,
                        c10::IntArrayRef stride) {
  TORCH_CHECK(tensor.device() == storage.device(), "Attempted to set the storage of a tensor on device \"",
              tensor.device(), "\" to a storage on different device \"", storage.device(), "\"");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  at::detail::check_size_nonnegative(size);
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  if (bytes_spanned(tensor) > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes_spanned(tensor));
  return tensor;
}

at::Tensor& set_empty(at::Tensor& tensor) {
  const c10::DeviceGuard on_its_device(tensor.device());
  return set_storage(tensor, at::Storage(at::Storage::use_byte_size_t(), 0, device_allocator(), true), 0, {0}, {});
}

// Unless the device is strict, all host memory counts as pinned: a copy that is right only because pageable memory
// makes it synchronous is a trap.
bool is_pageable(const at::Tensor& tensor) {
  return setup.strict && tensor.is_cpu() && !is_pinned(tensor.storage().data());
}

// A device's copy engine moves runs of bytes. Anything else takes a kernel.
bool moves_only_bytes(const at::Tensor& to, const at::Tensor& from) {
  const bool same_order = (to.is_contiguous() && from.is_contiguous()) ||
                          (to.strides() == from.strides() && to.is_non_overlapping_and_dense());
  return same_order && to.sizes() == from.sizes() && to.dtype() == from.dtype();
}

c10::StreamId current_stream_of(const at::Tensor& tensor) {
  const c10::DeviceGuard on_its_device(tensor.device());
  return current_stream();
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  for (const auto& side : {to, from})
    TORCH_CHECK(side.is_cpu() || side.is_privateuseone(), "sim cannot copy to or from ", side.device());
  if (to.numel() == 0) return to;
  const bool crosses = to.is_cpu() != from.is_cpu();
  const bool blocks = crosses && (!non_blocking || is_pageable(to) || is_pageable(from));
  const int64_t crossing = crosses ? to.numel() * (to.is_cpu() ? from : to).itemsize() : 0;
  if (crosses) add_moved(crossing);
  counts.blocking_copies += blocks;
  counts.operators += !moves_only_bytes(to, from);
  const HostScope scope;
  at::assert_no_internal_overlap(to);
  at::assert_no_partial_overlap(to, from);
  HostViews views;
  const auto run = [to = views.of(to), from = views.of(from).expand(to.sizes()), crossing] {
    if (crossing) take_the_links_time(crossing);
    to.copy_(from);
  };
  if (blocks || (!crosses && to.device() != from.device())) {
    for (const auto& side : {to, from})
      if (!side.is_cpu()) drain(current_stream_of(side));
    run();
  } else {
    submit({"aten::copy_", views.leases(), run}, current_stream_of(to.is_cpu() ? from : to));
  }
  return to;
}

at::Tensor as_strided(const at::Tensor& tensor, c10::IntArrayRef size, c10::IntArrayRef stride,
                      std::optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, size, stride, offset);
}

void record_tensor(at::Tensor& tensor, at::Stream stream) { record_stream(tensor.storage().data_ptr(), stream); }

// torch lets `p.data = x` cross between the CPU and its built-in devices only. Without that,
// `module.to(device)` would make new Parameters, and lose tied weights and the optimizer's references.
bool can_assign_data(const at::Tensor& tensor, const at::Tensor& data) {
  const auto dense = [](const at::Tensor& t) {
    return (t.is_cpu() || t.is_privateuseone()) && t.key_set().has(c10::DispatchKey::Dense);
  };
  return (dense(tensor) && dense(data)) || tensor.key_set() == data.key_set();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", sim::empty);
  m.impl("empty_strided", sim::empty_strided);
  m.impl("resize_", sim::resize);
  m.impl("set_", set_empty);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("copy_", sim::copy);
  m.impl("record_stream", record_tensor);
  m.impl("_has_compatible_shallow_copy_type", can_assign_data);
  // Every other view is built from these.
  m.impl("as_strided", sim::as_strided);
  m.impl("view", at::native::view);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
}

// Answered before a tensor subclass's __torch_dispatch__, as on any other device.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { m.impl("_has_compatible_shallow_copy_type", can_assign_data); }

}  // namespace sim
