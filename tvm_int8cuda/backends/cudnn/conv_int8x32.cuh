// Convolutions in the int8x32 layout, on cuDNN's descriptor API. It computes
//   int8(relu(alpha * sums + beta * residual + bias))
// with alpha and beta on the host. Zero points and unsigned types become parts of the bias.
#pragma once
#include <climits>
#include <memory>
#include <vector>

#include "../include/epilogue_pass.cuh"
#include "../include/repack.cuh"
#include "handle.cuh"
#include "vectors.cuh"

namespace int8cuda {

// Copies constants to the host. It uses a stream of its own, as the caller's may be capturing.
inline Status read_constants(const float* from, std::vector<float>& to) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaStream_t stream;
  cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (!error) {
    error = cudaMemcpyAsync(to.data(), from, 4 * to.size(), cudaMemcpyDeviceToHost, stream);
    if (!error) error = cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
  }
  cudaThreadExchangeStreamCaptureMode(&mode);
  return to_status(error);
}

template <bool kUnsignedImage>
__global__ void whole_bias_kernel(const __grid_constant__ Product p, const int* filter_sums,
                                  float* bias, int filters, float constant) {
  await_inputs();
  const int i = blockIdx.x * kVectorThreads + threadIdx.x;
  if (i >= filters) return;
  if (i >= p.n) return void(bias[i] = 0);
  const double sum = (p.offset ? p.offset[i] : 0) + (kUnsignedImage ? 128.0 * filter_sums[i] : 0);
  bias[i] = sum * p.scale[i] + p.bias[i] + constant;
}

#define INT8CUDA_DESCRIPTOR(Kind, name)                               \
  cudnn##Kind##Descriptor_t name;                                     \
  INT8CUDA_TRY(checked(CUDNN(cudnnCreate##Kind##Descriptor)(&name))); \
  const std::shared_ptr<void> owner_of_##name(name, CUDNN(cudnnDestroy##Kind##Descriptor))

struct VectorOperands {
  const void *image, *filters, *residual;
  const float* bias;
  void *out, *scratch;
  int64_t scratch_bytes;
  float alpha, beta;
  bool relu;
};

// The image holds its padding, and the channels and `filters` are whole vectors.
inline Status convolve_vectors(const Window& w, int filters, const VectorOperands& v,
                               cudaStream_t stream) {
  std::lock_guard<std::mutex> lock(cudnn_mutex);
  int device;
  cudnnHandle_t handle;
  INT8CUDA_TRY(cudaGetDevice(&device));
  INT8CUDA_TRY(cudnn_handle(device, &handle));
  INT8CUDA_DESCRIPTOR(Tensor, image);
  INT8CUDA_DESCRIPTOR(Tensor, out);
  INT8CUDA_DESCRIPTOR(Tensor, bias);
  INT8CUDA_DESCRIPTOR(Filter, filter);
  INT8CUDA_DESCRIPTOR(Convolution, convolution);
  INT8CUDA_DESCRIPTOR(Activation, activation);
  constexpr auto kLayout = CUDNN_TENSOR_NCHW_VECT_C;
  constexpr auto kType = CUDNN_DATA_INT8x32;
  const auto tensor = CUDNN(cudnnSetTensor4dDescriptor);
  for (cudnnStatus_t error : {
           tensor(image, kLayout, kType, w.images, w.channels, w.height, w.width),
           tensor(out, kLayout, kType, w.images, filters, w.out_height, w.out_width),
           tensor(bias, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, filters, 1, 1),
           CUDNN(cudnnSetFilter4dDescriptor)(filter, kType, kLayout, filters, w.channels, w.rows,
                                             w.columns),
           CUDNN(cudnnSetConvolution2dDescriptor)(convolution, 0, 0, w.stride_y, w.stride_x, 1, 1,
                                                  CUDNN_CROSS_CORRELATION, CUDNN_DATA_INT32),
           CUDNN(cudnnSetConvolutionMathType)(convolution, CUDNN_TENSOR_OP_MATH),
           CUDNN(cudnnSetActivationDescriptor)(
               activation, v.relu ? CUDNN_ACTIVATION_RELU : CUDNN_ACTIVATION_IDENTITY,
               CUDNN_NOT_PROPAGATE_NAN, 0),
           CUDNN(cudnnSetStream)(handle, stream),
       })
    INT8CUDA_TRY(checked(error));
  return checked(CUDNN(cudnnConvolutionBiasActivationForward)(
      handle, &v.alpha, image, v.image, filter, v.filters, convolution,
      CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, v.scratch, v.scratch_bytes, &v.beta, out,
      v.residual, bias, v.bias, activation, out, v.out));
}

// With kPass, the epilogue begins by rounding to a byte. cuDNN then stops at that byte, and our
// own pass takes it for the sum.
template <class C>
Status conv_int8x32(const Arguments& arguments, void* workspace, cudaStream_t stream) {
  using E = typename C::Epilogue;
  using Out = typename E::Out;
  constexpr bool kResidual = E::kResidual && !C::kPass;
  Product p = Product::of<true>(arguments);
  std::vector<float> scales(p.n), scalars(E::kScalars);
  INT8CUDA_TRY(read_constants(p.scale, scales));
  if (p.scalars) INT8CUDA_TRY(read_constants(p.scalars, scalars));
  if (std::count(scales.begin(), scales.end(), scales[0]) != p.n)
    return "cuDNN's int8x32 convolution was given filters of different scales";

  // What is stored, or goes on to the pass, is cuDNN's signed byte plus `shift`.
  const int zero = E::kOutZero && !C::kPass ? scalars.back() : 0;
  const int shift = (C::kClips ? int(scalars[0]) : C::kLeastByte) + 128;
  float constant = zero - shift;
  if constexpr (kResidual)
    constant += ((std::is_signed_v<typename E::Residual> ? 0 : 128) - scalars[1]) * scalars[0];

  Window in = p.window, result{};
  result.images = in.images, result.height = in.out_height, result.width = in.out_width;
  result.channels = p.n;
  const int filters = ceil_div(p.n, kVectorBytes) * kVectorBytes;
  BumpAllocator allocator(workspace);
  uint8_t* image = allocator.take<uint8_t>(vector_bytes(in));
  uint8_t* out = allocator.take<uint8_t>(vector_bytes(result));
  uint8_t* residual = kResidual ? allocator.take<uint8_t>(vector_bytes(result)) : out;
  int* rounded = C::kPass ? allocator.take<int>(int64_t(p.m) * p.n) : nullptr;
  float* bias = allocator.take<float>(filters);
  // The packed operand holds the filters' sums, and then the filters.
  const int* filter_sums = static_cast<const int*>(arguments.packed);

  INT8CUDA_TRY(to_vectors<typename C::Image>(p.a, image, in, stream));
  if constexpr (kResidual)
    INT8CUDA_TRY(to_vectors<typename E::Residual>(p.residual, residual, result, stream));
  INT8CUDA_TRY(
      (Launch<whole_bias_kernel<std::is_unsigned_v<typename C::Image>>, kVectorThreads>::run(
          ceil_div(filters, kVectorThreads), stream, p, filter_sums, bias, filters, constant)));
  in.height += in.top + in.bottom, in.width += in.left + in.right;
  in.channels = ceil_div(in.channels, kVectorBytes) * kVectorBytes;
  INT8CUDA_TRY(convolve_vectors(in, filters,
                                {image, filter_sums + filters, residual, bias, out, allocator.next,
                                 int64_t(C::kScratchMebibytes) << 20, scales[0],
                                 kResidual ? scalars[0] : 0, C::kRelu && zero == shift},
                                stream));
  if constexpr (C::kPass) {
    INT8CUDA_TRY(from_vectors(out, rounded, result, shift, INT_MIN, stream));
    p.scale = p.bias = nullptr, p.offset = nullptr;
    return epilogue_pass<E, C::kVector>(p, rounded, p.n, {}, stream);
  } else {
    return from_vectors(out, (Out*)p.out, result, shift, C::kRelu ? zero : INT_MIN, stream);
  }
}

}  // namespace int8cuda
