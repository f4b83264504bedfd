// The test device's kernels for Paddle: those that the cases use.
#include "paddle_host_call.h"
#include "paddle/phi/core/tensor_utils.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/adam_kernel.h"
#include "paddle/phi/kernels/adamw_kernel.h"
#include "paddle/phi/kernels/add_n_kernel.h"
#include "paddle/phi/kernels/amp_kernel.h"
#include "paddle/phi/kernels/arange_kernel.h"
#include "paddle/phi/kernels/bitwise_kernel.h"
#include "paddle/phi/kernels/c_embedding_kernel.h"
#include "paddle/phi/kernels/c_embedding_grad_kernel.h"
#include "paddle/phi/kernels/cast_kernel.h"
#include "paddle/phi/kernels/clip_kernel.h"
#include "paddle/phi/kernels/compare_kernel.h"
#include "paddle/phi/kernels/concat_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_kernel.h"
#include "paddle/phi/kernels/cross_entropy_grad_kernel.h"
#include "paddle/phi/kernels/dropout_kernel.h"
#include "paddle/phi/kernels/dropout_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_grad_kernel.h"
#include "paddle/phi/kernels/embedding_kernel.h"
#include "paddle/phi/kernels/embedding_grad_kernel.h"
#include "paddle/phi/kernels/empty_kernel.h"
#include "paddle/phi/kernels/eye_kernel.h"
#include "paddle/phi/kernels/fill_kernel.h"
#include "paddle/phi/kernels/full_kernel.h"
#include "paddle/phi/kernels/gather_kernel.h"
#include "paddle/phi/kernels/gather_grad_kernel.h"
#include "paddle/phi/kernels/gelu_kernel.h"
#include "paddle/phi/kernels/gelu_grad_kernel.h"
#include "paddle/phi/kernels/lamb_kernel.h"
#include "paddle/phi/kernels/layer_norm_kernel.h"
#include "paddle/phi/kernels/layer_norm_grad_kernel.h"
#include "paddle/phi/kernels/logical_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/mean_all_kernel.h"
#include "paddle/phi/kernels/mean_all_grad_kernel.h"
#include "paddle/phi/kernels/merged_momentum_kernel.h"
#include "paddle/phi/kernels/momentum_kernel.h"
#include "paddle/phi/kernels/reduce_max_kernel.h"
#include "paddle/phi/kernels/reduce_mean_kernel.h"
#include "paddle/phi/kernels/reduce_mean_grad_kernel.h"
#include "paddle/phi/kernels/reduce_sum_kernel.h"
#include "paddle/phi/kernels/reduce_sum_grad_kernel.h"
#include "paddle/phi/kernels/scale_kernel.h"
#include "paddle/phi/kernels/set_value_kernel.h"
#include "paddle/phi/kernels/sgd_kernel.h"
#include "paddle/phi/kernels/softmax_kernel.h"
#include "paddle/phi/kernels/softmax_grad_kernel.h"
#include "paddle/phi/kernels/split_kernel.h"
#include "paddle/phi/kernels/squared_l2_norm_kernel.h"
#include "paddle/phi/kernels/stack_kernel.h"
#include "paddle/phi/kernels/top_k_kernel.h"
#include "paddle/phi/kernels/uniform_kernel.h"

namespace testdevice {

// Where the `index`th element of a strided tensor lies, in elements from its first.
int64_t OffsetOf(int64_t index, const phi::DDim& shape, const phi::DDim& strides) {
  int64_t offset = 0;
  for (int axis = shape.size() - 1; axis >= 0; index /= shape[axis--]) {
    offset += index % shape[axis] * strides[axis];
  }
  return offset;
}

template <typename T>
void CopyStrided(const DenseTensor& from, DenseTensor* to) {
  for (int64_t index = 0; index < from.numel(); ++index) {
    to->data<T>()[OffsetOf(index, to->dims(), to->strides())] =
        from.data<T>()[OffsetOf(index, from.dims(), from.strides())];
  }
}

// With these two, slices and transposes are views, as they are on a GPU.
template <typename T, typename Context>
void Contiguous(const Context& device, const DenseTensor& input, DenseTensor* output) {
  const phi::DenseTensorMeta meta(input.dtype(), input.dims());
  output->set_meta(meta);
  device.template Alloc<T>(output);
  CopyStrided<T>(input, output);
}

template <typename T, typename Context>
void StridedCopy(const Context&, const DenseTensor& input, const std::vector<int64_t>& shape,
                 const std::vector<int64_t>& strides, int64_t offset, DenseTensor* output) {
  phi::DenseTensorMeta meta(input.dtype(), common::make_ddim(shape), common::make_ddim(strides));
  meta.offset = offset;
  output->set_meta(meta);
  CopyStrided<T>(input, output);
}

template <typename T, typename Context>
void Assign(const Context& device, const DenseTensor& input, DenseTensor* output) {
  phi::Copy(device, input, input.place(), false, output);
}

// Paddle has no CPU kernel of this one.
template <typename T, typename Context>
void Identity(const Context& device, const DenseTensor& input, int, bool, bool,
              DenseTensor* output) {
  Contiguous<T>(device, input, output);
}

// Paddle's ParallelCrossEntropy for plug-ins needs zeros for a class that is out of range, as a
// GPU gives. The CPU's kernel raises.
template <typename T, typename Context>
void OneHot(const Context& device, const DenseTensor& classes, const phi::Scalar& count,
            DenseTensor* output) {
  float* values = device.template Alloc<float>(output);
  const int64_t width = count.to<int64_t>();
  for (int64_t index = 0; index < output->numel(); ++index) {
    values[index] = classes.data<T>()[index / width] == index % width;
  }
}

#define ADD(op, function, master_input, ...)                                 \
  struct op##_op {                                                           \
    static const char* name() { return #op; }                                \
    enum { master = master_input };                                          \
  };                                                                         \
  Kernel<op##_op, decltype(phi::function<float, phi::CPUContext>)>::Add({__VA_ARGS__})
#define KERNEL(op, function) ADD(op, function, -1)
#define OPTIMIZER(op, function, master, ...) ADD(op, function, master, __VA_ARGS__)

[[maybe_unused]] const bool added = [] {
  KERNEL(add, AddKernel);
  KERNEL(add_grad, AddGradKernel);
  KERNEL(add_n, AddNKernel);
  KERNEL(arange, ArangeKernel);
  KERNEL(arange_tensor, ArangeTensorKernel);
  KERNEL(bitwise_or, BitwiseOrKernel);
  KERNEL(bitwise_right_shift, BitwiseRightShiftKernel);
  KERNEL(bitwise_xor, BitwiseXorKernel);
  KERNEL(c_embedding, CEmbeddingKernel);
  KERNEL(c_embedding_grad, CEmbeddingGradKernel);
  KERNEL(cast, CastKernel);
  KERNEL(clip, ClipKernel);
  KERNEL(concat, ConcatKernel);
  KERNEL(concat_grad, ConcatGradKernel);
  KERNEL(cross_entropy_with_softmax, CrossEntropyWithSoftmaxKernel);
  KERNEL(cross_entropy_with_softmax_grad, CrossEntropyWithSoftmaxGradKernel);
  KERNEL(div_scale, DivScaleKernel);
  KERNEL(divide, DivideKernel);
  KERNEL(divide_grad, DivideGradKernel);
  KERNEL(dropout, DropoutRawKernel);
  KERNEL(dropout_grad, DropoutGradRawKernel);
  KERNEL(embedding, EmbeddingKernel);
  KERNEL(embedding_grad, EmbeddingGradKernel);
  KERNEL(empty, EmptyKernel);
  KERNEL(empty_like, EmptyLikeKernel);
  KERNEL(exp, ExpKernel);
  KERNEL(eye, EyeKernel);
  KERNEL(fill, FillKernel);
  KERNEL(full, FullKernel);
  KERNEL(full_like, FullLikeKernel);
  KERNEL(gather, GatherKernel);
  KERNEL(gather_grad, GatherGradKernel);
  KERNEL(gelu, GeluKernel);
  KERNEL(gelu_grad, GeluGradKernel);
  KERNEL(greater_equal, GreaterEqualKernel);
  KERNEL(greater_than, GreaterThanKernel);
  KERNEL(layer_norm, LayerNormKernel);
  KERNEL(layer_norm_grad, LayerNormGradKernel);
  KERNEL(less_than, LessThanKernel);
  KERNEL(log, LogKernel);
  KERNEL(logical_and, LogicalAndKernel);
  KERNEL(matmul, MatmulKernel);
  KERNEL(matmul_grad, MatmulGradKernel);
  KERNEL(max, MaxKernel);
  KERNEL(maximum, MaximumKernel);
  KERNEL(mean, MeanKernel);
  KERNEL(mean_all, MeanAllKernel);
  KERNEL(mean_all_grad, MeanAllGradKernel);
  KERNEL(mean_grad, ReduceMeanGradKernel);
  KERNEL(multiply, MultiplyKernel);
  KERNEL(multiply_grad, MultiplyGradKernel);
  KERNEL(not_equal, NotEqualKernel);
  KERNEL(rsqrt, RsqrtKernel);
  KERNEL(rsqrt_grad, RsqrtGradKernel);
  KERNEL(scale, ScaleKernel);
  KERNEL(set_value, SetValueKernel);
  KERNEL(set_value_with_tensor, SetTensorValueKernel);
  KERNEL(silu, SiluKernel);
  KERNEL(silu_grad, SiluGradKernel);
  KERNEL(softmax, SoftmaxKernel);
  KERNEL(softmax_grad, SoftmaxGradKernel);
  KERNEL(split, SplitKernel);
  KERNEL(split_with_num, SplitWithNumKernel);
  KERNEL(sqrt, SqrtKernel);
  KERNEL(square, SquareKernel);
  KERNEL(squared_l2_norm, SquaredL2NormKernel);
  KERNEL(stack, StackKernel);
  KERNEL(subtract, SubtractKernel);
  KERNEL(sum, SumKernel);
  KERNEL(sum_grad, ReduceSumGradKernel);
  KERNEL(topk, TopkKernel);
  KERNEL(uniform, UniformKernel);
  KERNEL(check_finite_and_unscale, CheckFiniteAndUnscaleKernel);
  OPTIMIZER(adam, AdamDenseKernel, 8, 6, 7);
  OPTIMIZER(adamw, AdamwDenseKernel, 8, 6, 7);
  OPTIMIZER(lamb, LambKernel, 7, 5, 6);
  OPTIMIZER(momentum, MomentumDenseKernel, 4);
  OPTIMIZER(sgd, SGDDenseKernel, 3);
  OPTIMIZER(merged_adam, MergedAdamKernel, 8, 6, 7);
  OPTIMIZER(merged_momentum, MergedMomentumKernel, 4);
  return true;
}();

}  // namespace testdevice

#define OWN_KERNEL(op, function)                                                             \
  PD_REGISTER_PLUGIN_KERNEL(op, testdevice, ALL_LAYOUT, testdevice::function, bool, uint8_t, \
                            int16_t, int, int64_t, float, double, phi::dtype::float16,       \
                            phi::dtype::bfloat16) {}
OWN_KERNEL(assign, Assign)
OWN_KERNEL(contiguous, Contiguous)
OWN_KERNEL(strided_copy, StridedCopy)
OWN_KERNEL(c_identity, Identity)
PD_REGISTER_PLUGIN_KERNEL(one_hot, testdevice, ALL_LAYOUT, testdevice::OneHot, int, int64_t) {}
