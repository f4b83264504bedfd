// Makes a kernel of the test device from Paddle's CPU kernel of the same name.
//
// Inputs are copied to the host and outputs are copied back in place, so views and fused buffers
// behave as on a GPU. Where the CPU has no half-precision kernel, the fp32 one does the work.
#pragma once

#include <cstring>
#include <deque>
#include <functional>

#include "driver.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/generator.h"
#include "paddle/phi/core/kernel_registry.h"

namespace testdevice {

using phi::DataType;
using phi::DenseTensor;
using Inputs = std::vector<const DenseTensor*>;

inline bool IsHalf(DataType type) {
  return type == DataType::FLOAT16 || type == DataType::BFLOAT16;
}

inline phi::KernelKey OnCpu(DataType type) {
  return {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, type};
}

inline const phi::Kernel* CpuKernel(const std::string& name, DataType type) {
  auto& kernels = phi::KernelFactory::Instance().kernels();
  const auto named = kernels.find(name);
  if (named == kernels.end() || !named->second.count(OnCpu(type))) return nullptr;
  return &named->second.at(OnCpu(type));
}

// Both tensors have memory for their elements. Their types are equal, or fp32 and a half type.
inline void CopyValues(const DenseTensor& from, DenseTensor* to) {
  auto convert = [&](auto source, auto target) {
    auto* values = static_cast<const decltype(source)*>(from.data());
    std::transform(values, values + from.numel(), static_cast<decltype(target)*>(to->data()),
                   [](auto value) { return decltype(target)(value); });
  };
  if (from.numel() == 0) return;
  if (from.dtype() == to->dtype()) {
    std::memmove(to->data(), from.data(), from.numel() * phi::SizeOf(from.dtype()));
  } else if (from.dtype() == DataType::FLOAT16) {
    convert(phi::dtype::float16(), float());
  } else if (from.dtype() == DataType::BFLOAT16) {
    convert(phi::dtype::bfloat16(), float());
  } else if (to->dtype() == DataType::FLOAT16) {
    convert(float(), phi::dtype::float16());
  } else {
    convert(float(), phi::dtype::bfloat16());
  }
}

// The host's copies of one call's tensors.
class HostCall {
 public:
  HostCall(const phi::CustomContext& device, bool widens) : device_(device), widens_(widens) {
    host.SetAllocator(&device.GetHostAllocator());
    host.SetHostAllocator(&device.GetHostAllocator());
    host.SetZeroAllocator(&device.GetHostZeroAllocator());
    host.SetHostZeroAllocator(&device.GetHostZeroAllocator());
    // Dropout draws from the device's own generator.
    host.SetGenerator(phi::DefaultCustomDeviceGenerator(device.GetPlace()).get());
  }

  template <typename Attribute>
  const Attribute& Stage(const Attribute& attribute) {
    return attribute;
  }

  const DenseTensor& Stage(const DenseTensor& tensor) { return Mirror(tensor); }

  paddle::optional<DenseTensor> Stage(const paddle::optional<DenseTensor>& tensor) {
    return tensor ? paddle::optional<DenseTensor>(Mirror(*tensor)) : paddle::none;
  }

  Inputs Stage(const Inputs& tensors) {
    Inputs mirrors;
    for (auto* tensor : tensors) mirrors.push_back(&Mirror(*tensor));
    return mirrors;
  }

  paddle::optional<Inputs> Stage(const paddle::optional<Inputs>& tensors) {
    return tensors ? paddle::optional<Inputs>(Stage(*tensors)) : paddle::none;
  }

  DenseTensor* Stage(DenseTensor* output) {
    if (output) outputs.emplace_back(output, &Mirror(*output));
    return output ? outputs.back().second : nullptr;
  }

  std::vector<DenseTensor*> Stage(std::vector<DenseTensor*> tensors) {
    for (auto& tensor : tensors) tensor = Stage(tensor);
    return tensors;
  }

  void CopyBack() {
    for (auto [output, mirror] : outputs) {
      if (!mirror->has_allocation()) continue;
      const DataType type = widens_ && IsHalf(output->dtype()) ? output->dtype() : mirror->dtype();
      if (output->dims() != mirror->dims()) output->Resize(mirror->dims());
      // Adam keeps its powers of beta on the host, and a GPU leaves them there.
      if (!output->initialized() || output->place() != phi::CPUPlace()) device_.Alloc(output, type);
      CopyValues(*mirror, output);
    }
  }

  phi::CPUContext host;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> outputs;

 private:
  // A tensor that is both input and output has one copy, so a kernel can see that it is in place.
  DenseTensor& Mirror(const DenseTensor& tensor) {
    for (auto& [original, mirror] : mirrors_) {
      if (original == &tensor) return mirror;
    }
    const DataType type = widens_ && IsHalf(tensor.dtype()) ? DataType::FLOAT32 : tensor.dtype();
    const DenseTensor empty(std::shared_ptr<phi::Allocation>(), {type, tensor.dims()});
    DenseTensor& mirror = mirrors_.emplace_back(&tensor, empty).second;
    if (tensor.initialized() && tensor.capacity() >= tensor.numel() * phi::SizeOf(tensor.dtype())) {
      if (tensor.place() != device_.GetPlace() && tensor.place() != phi::CPUPlace()) {
        throw std::runtime_error("A kernel on " + device_.GetPlace().DebugString() +
                                 " got a tensor on " + tensor.place().DebugString());
      }
      host.Alloc(&mirror, type);
      CopyValues(tensor, &mirror);
    }
    return mirror;
  }

  const phi::CustomContext& device_;
  const bool widens_;
  std::deque<std::pair<const DenseTensor*, DenseTensor>> mirrors_;
};

inline Inputs Listed(const DenseTensor& tensor) { return {&tensor}; }
inline Inputs Listed(const Inputs& tensors) { return tensors; }

template <typename Op, typename Signature>
struct Kernel;

// `Op` has the kernel's `name()`, and the position of its `master` weights, or -1.
template <typename Op, typename... Arguments>
struct Kernel<Op, void(const phi::CPUContext&, Arguments...)> {
  using OnHost = void (*)(const phi::CPUContext&, Arguments...);

  static bool Widens(DataType type) {
    // That CPU kernel clears 4 bytes for each element, which overruns a half-precision gradient.
    const bool overruns = Op::name() == std::string("c_embedding_grad");
    return IsHalf(type) && (Op::master >= 0 || overruns || !CpuKernel(Op::name(), type));
  }

  static void Call(DataType type, const phi::CustomContext& device, Arguments... arguments) {
    HostCall call(device, Widens(type));
    std::tuple<decltype(call.Stage(arguments))...> staged{call.Stage(arguments)...};
    size_t masters = 0;
    if constexpr (Op::master >= 0) {  // update each master weight, and round it into its parameter
      if (const auto& given = std::get<Op::master>(staged); given && Widens(type)) {
        for (auto* parameter : Listed(std::get<0>(staged))) {
          CopyValues(*Listed(*given)[masters++], const_cast<DenseTensor*>(parameter));
        }
      }
    }
    const auto* kernel = CpuKernel(Op::name(), Widens(type) ? DataType::FLOAT32 : type);
    auto* on_host = kernel->template GetVariadicKernelFn<OnHost>();
    std::apply([&](auto&... each) { on_host(call.host, each...); }, staged);
    // An optimizer's outputs begin with the parameters, and end with their master weights.
    for (size_t index = 0, first = call.outputs.size() - masters; index < masters; ++index) {
      CopyValues(*call.outputs[index].second, call.outputs[first + index].second);
    }
    call.CopyBack();
  }

  template <DataType type>
  static void Typed(const phi::CustomContext& device, Arguments... arguments) {
    Call(type, device, arguments...);
  }

  template <DataType type>
  static void AddType(const std::vector<int>& host_inputs) {
    const DataType cpu_type = Widens(type) ? DataType::FLOAT32 : type;
    const phi::Kernel* model = CpuKernel(Op::name(), cpu_type);
    if (!model) return;
    // Eager calls take the second way in. Compiled graphs and `_legacy_C_ops` take the first.
    phi::Kernel kernel(PHI_KERNEL(Typed<type>), reinterpret_cast<void*>(&Typed<type>));
    const phi::Backend backend = paddle::experimental::StringToBackend(kType);
    auto* definitions = kernel.mutable_args_def();
    *definitions = model->args_def();
    auto adapt = [&](phi::TensorArgDef& each) {
      if (each.backend == phi::Backend::CPU) each.backend = backend;
      if (each.dtype == cpu_type) each.dtype = type;
    };
    for (auto& each : definitions->input_defs()) adapt(each);
    for (auto& each : definitions->output_defs()) adapt(each);
    for (int input : host_inputs) kernel.InputAt(input).SetBackend(phi::Backend::ALL_BACKEND);
    phi::CustomKernelMap::Instance().RegisterCustomKernel(
        Op::name(), {backend, phi::DataLayout::ALL_LAYOUT, type}, kernel);
  }

  // `host_inputs` may stay on the host.
  static void Add(const std::vector<int>& host_inputs = {}) {
    AddType<DataType::BOOL>(host_inputs);
    AddType<DataType::UINT8>(host_inputs);
    AddType<DataType::INT16>(host_inputs);
    AddType<DataType::INT32>(host_inputs);
    AddType<DataType::INT64>(host_inputs);
    AddType<DataType::FLOAT16>(host_inputs);
    AddType<DataType::BFLOAT16>(host_inputs);
    AddType<DataType::FLOAT32>(host_inputs);
    AddType<DataType::FLOAT64>(host_inputs);
  }
};

}  // namespace testdevice
