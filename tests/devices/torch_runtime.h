// The test device's runtime for Torch, as a PrivateUse1 backend: memory, streams and kernels.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <array>
#include <atomic>

#include "driver.h"

namespace testdevice {

using at::Tensor;
constexpr auto kDevice = c10::DeviceType::PrivateUse1;

inline thread_local c10::DeviceIndex current_device = 0;

// A generator is a seed and an offset, as CUDA's is. DTensor's tracker moves the offset by shard.
inline Tensor GeneratorOf(int index) {
  static std::map<int, Tensor> generators;
  return generators.try_emplace(index, at::zeros({2}, at::kLong)).first->second;
}

// As by a caching allocator, memory stays reserved once it has been asked for.
inline std::array<std::atomic<size_t>, 128> reserved;

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(DriverWorks(), "The test device's driver was started before a fork");
    reserved[current_device] += bytes;
    void* data = bytes ? std::malloc(bytes) : nullptr;
    return {data, data, std::free, {kDevice, current_device}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
inline Allocator allocator;

// All work is done by the time that a call returns, so there is never anything to wait for.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  using Stream = c10::Stream;
  c10::DeviceType type() const override { return kDevice; }
  Index deviceCount() const noexcept override { return Count(); }
  Device getDevice() const override { return {kDevice, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, Index, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(Index) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return Count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  // DDP asserts this of the memory that it has asked to be pinned.
  bool isPinnedPtr(const void*) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr memory = allocator.allocate(bytes);
    if (storage.data()) std::memcpy(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

// The same memory as a CPU tensor.
inline Tensor OnHost(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  TORCH_CHECK(tensor.numel() == 0 || tensor.storage().data(), "The tensor's memory was freed");
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                       tensor.options().device(at::kCPU));
}

inline Tensor EmptyStrided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                           std::optional<at::ScalarType> type, std::optional<at::Layout>,
                           std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  Tensor tensor = at::detail::empty_strided_generic(
      shape, strides, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::dtype_or_default(type));
  // CUDA fills new memory in deterministic mode. These bytes are NaN in every floating type.
  if (at::globalContext().deterministicAlgorithms() && tensor.numel()) {
    std::memset(tensor.data_ptr(), tensor.is_floating_point() ? 0xff : 1, tensor.storage().nbytes());
  }
  return tensor;
}

inline Tensor Empty(c10::IntArrayRef shape, std::optional<at::ScalarType> type,
                    std::optional<at::Layout> layout, std::optional<at::Device> device,
                    std::optional<bool> pinned, std::optional<at::MemoryFormat>) {
  return EmptyStrided(shape, c10::contiguous_strides(shape), type, layout, device, pinned);
}

inline const Tensor& Resize(const Tensor& tensor, c10::IntArrayRef shape,
                            std::optional<at::MemoryFormat> = {}) {
  if (tensor.sizes() == shape) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  const size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
  return tensor;
}

inline Tensor& SetStorage(Tensor& tensor, c10::Storage storage, int64_t offset,
                          c10::IntArrayRef shape, c10::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      shape, strides.empty() ? c10::IntArrayRef(c10::contiguous_strides(shape)) : strides, offset);
  return tensor;
}

inline thread_local bool is_computing = false;

inline Tensor Copy(const Tensor& from, const Tensor& to, bool = false) {
  if (!from.is_cpu() && to.is_cpu() && !is_computing) CountCopyToHost(from.nbytes());
  OnHost(to).copy_(OnHost(from));
  return to;
}

// As on CUDA, an operation's tensors are on one device. Only scalars and indices may be on the host.
inline std::optional<at::Device> OneDevice(const c10::OperatorHandle& op,
                                           c10::ArrayRef<c10::IValue> arguments) {
  std::optional<at::Device> device;
  auto check = [&](const Tensor& tensor) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return;
    if (!device) device = tensor.device();
    TORCH_CHECK(tensor.device() == *device, op.operator_name(), " got tensors on ", *device,
                " and ", tensor.device());
  };
  for (const auto& argument : arguments) {
    if (argument.isTensor()) check(argument.toTensor());
    if (!argument.isTensorList()) continue;
    for (const Tensor& tensor : argument.toTensorVector()) check(tensor);
  }
  return device;
}

// Torch's CPU kernels do the arithmetic. Random ones draw from the device's own generator.
inline void Compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto device = OneDevice(op, torch::jit::last(stack, op.schema().arguments().size()));
  c10::OptionalDeviceGuard guard(device);
  const auto restore = c10::make_scope_exit(
      [before = std::exchange(is_computing, true)] { is_computing = before; });
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) {
    return at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  }
  at::Generator host = at::detail::getDefaultCPUGenerator();
  const Tensor kept = host.get_state();
  int64_t* own = GeneratorOf(current_device).data_ptr<int64_t>();
  host.set_current_seed(c10::hash_combine(own[0], own[1]));
  own[1] += 4;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  host.set_state(kept);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, kernels) {
  kernels.impl("empty.memory_format", Empty);
  kernels.impl("empty_strided", EmptyStrided);
  kernels.impl("resize_", Resize);
  kernels.impl("as_strided", at::native::as_strided_tensorimpl);
  kernels.impl("unfold", at::native::unfold);
  kernels.impl("view", at::native::view);
  kernels.impl("_reshape_alias", at::native::_reshape_alias);
  kernels.impl("set_.source_Tensor", at::native::set_tensor_);
  kernels.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  kernels.impl("set_.source_Storage_storage_offset", SetStorage);
  kernels.impl("_copy_from", Copy);
  kernels.impl("_copy_from_and_resize", [](const Tensor& from, const Tensor& to) {
    return Copy(from, Resize(to, from.sizes()));
  });
  kernels.impl("_local_scalar_dense", [](const Tensor& tensor) {
    CountCopyToHost(tensor.nbytes());
    return OnHost(tensor).item();
  });
  kernels.impl("record_stream", [](Tensor&, c10::Stream) {});
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, kernels) {
  kernels.fallback(torch::CppFunction::makeFromBoxedFunction<&Compute>());
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace testdevice
