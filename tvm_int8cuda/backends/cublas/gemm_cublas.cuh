// Int8 GEMMs on cuBLASLt. It is column-major, so it computes outᵀ = b · aᵀ: its "TN" layout.
#pragma once
#include <cublasLt.h>

#include <array>
#include <map>
#include <mutex>

#include "../include/epilogue_pass.cuh"
#include "../../toolchain/cuda/library.cuh"
#include "../include/repack.cuh"

namespace int8cuda {

constexpr size_t kCublasWorkspace = 4 << 20;  // LIBRARY_WORKSPACE in __init__.py

inline void* cublas_library() {
  static void* library = open_library("libcublasLt.so.13", "cu13");
  return library;
}

#define CUBLAS(function, ...)                                                        \
  if (cublasStatus_t error = INT8CUDA_CALL(cublas_library(), function)(__VA_ARGS__)) \
  return composed(std::string(#function " failed: ") +                               \
                  INT8CUDA_CALL(cublas_library(), cublasLtGetStatusString)(error))

struct CublasOperand {
  const uint8_t* from;
  uint32_t* shifted;  // null if it is signed already
  int* sums;          // of its signed rows; null if they are not needed
  int rows;
};

// A warp takes a row of either operand.
template <int kThreads>
__global__ void shift_and_sum_kernel(CublasOperand a, CublasOperand b, int words) {
  await_inputs();
  int row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, sum = 0;
  const CublasOperand operand = row < a.rows ? a : b;
  if (row >= a.rows) row -= a.rows;
  if (row >= operand.rows) return;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < words; i += 32) {
    const int64_t at = int64_t(row) * words + i;
    uint32_t word = reinterpret_cast<const uint32_t*>(operand.from)[at];
    if (operand.shifted) operand.shifted[at] = word ^= 0x80808080u;
    sum = __dp4a(int(word), 0x01010101, sum);
  }
  sum = warp_sum(sum);
  if (operand.sums && threadIdx.x % 32 == 0) operand.sums[row] = sum;
}

template <class C>
struct CublasPlan {
  cublasLtHandle_t handle;
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t weights, activations, out;
  cublasLtMatmulAlgo_t algorithm;

  template <class T>
  static Status set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t key, T value) {
    CUBLAS(cublasLtMatmulDescSetAttribute, operation, key, &value, sizeof value);
    return nullptr;
  }

  static Status lay_out(cublasLtMatrixLayout_t layout, cudaDataType type, int rows, int columns,
                        int batch, bool batched) {
    const int64_t stride = batched ? int64_t(rows) * columns : 0;
    CUBLAS(cublasLtMatrixLayoutInit_internal, layout, sizeof *layout, type, rows, columns, rows);
    CUBLAS(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
           sizeof batch);
    CUBLAS(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
           &stride, sizeof stride);
    return nullptr;
  }

  Status make(const Product& p) {
    CUBLAS(cublasLtMatmulDescInit_internal, &operation, sizeof operation, CUBLAS_COMPUTE_32I,
           C::kFused ? CUDA_R_32F : CUDA_R_32I);
    INT8CUDA_TRY(set(&operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
    if constexpr (C::kFused) {
      INT8CUDA_TRY(set(&operation, CUBLASLT_MATMUL_DESC_POINTER_MODE,
                       CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST));
      INT8CUDA_TRY(set(&operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
                       C::kRelu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS));
      INT8CUDA_TRY(set(&operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias));
    }
    INT8CUDA_TRY(lay_out(&weights, CUDA_R_8I, p.k, p.n, p.batch, p.b_batched));
    INT8CUDA_TRY(lay_out(&activations, CUDA_R_8I, p.k, p.m, p.batch, p.a_batched));
    INT8CUDA_TRY(lay_out(&out, C::kFused ? CUDA_R_8I : CUDA_R_32I, p.n, p.m, p.batch, true));

    cublasLtMatmulPreferenceOpaque_t preference;
    const uint64_t workspace = kCublasWorkspace;
    const uint32_t alignment = 16;
    CUBLAS(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference);
    CUBLAS(cublasLtMatmulPreferenceSetAttribute, &preference,
           CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace);
    for (auto key :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      CUBLAS(cublasLtMatmulPreferenceSetAttribute, &preference, key, &alignment, sizeof alignment);
    }
    cublasLtMatmulHeuristicResult_t results[C::kRank + 1];
    int count = 0;
    CUBLAS(cublasLtMatmulAlgoGetHeuristic, handle, &operation, &weights, &activations, &out, &out,
           &preference, C::kRank + 1, results, &count);
    if (count == 0) return "cuBLASLt has no algorithm for this problem";
    algorithm = results[count - 1].algo;
    return nullptr;
  }

  // A copy of the plan for these sizes, which is made once.
  Status fetch(const Product& p) {
    static std::mutex mutex;
    static cublasLtHandle_t handles[kMaxDevices];
    static std::map<std::array<int, 7>, CublasPlan> plans;
    if (!cublas_library()) return "libcublasLt.so.13 was not found. Run: pip install nvidia-cublas";
    int device;
    INT8CUDA_TRY(cudaGetDevice(&device));
    const std::array<int, 7> key = {device, p.batch, p.m, p.n, p.k, p.a_batched, p.b_batched};
    std::lock_guard<std::mutex> lock(mutex);
    if (auto found = plans.find(key); found != plans.end()) return *this = found->second, nullptr;
    if (!handles[device]) {
      CUBLAS(cublasLtCreate, &handles[device]);
    }
    handle = handles[device];
    INT8CUDA_TRY(make(p));
    if (plans.size() >= 1024) plans.clear();
    plans[key] = *this;
    return nullptr;
  }
};

template <class C>
Status gemm_cublas(const Arguments& arguments, void* workspace, cudaStream_t stream) {
  const Product p = Product::of<false>(arguments);
  static_assert(C::kPass || !(C::kShiftA || C::kShiftB), "the pass makes up for a shift");
  static_assert(!(C::kFused && C::kPass), "the epilogue runs once");
  CublasPlan<C> plan;
  INT8CUDA_TRY(plan.fetch(p));
  BumpAllocator allocator(workspace);
  void* scratch = allocator.take<uint8_t>(kCublasWorkspace);
  void* out = C::kPass ? allocator.take<int>(int64_t(p.batch) * p.m * p.n) : p.out;

  CublasOperand a{p.a, nullptr, nullptr, p.a_rows()}, b{p.b, nullptr, nullptr, p.b_rows()};
  if constexpr (C::kShiftA) {
    a.shifted = allocator.take<uint32_t>(int64_t(a.rows) * p.k / 4),
    b.sums = allocator.take<int>(b.rows);
  }
  if constexpr (C::kShiftB) {
    b.shifted = allocator.take<uint32_t>(int64_t(b.rows) * p.k / 4),
    a.sums = allocator.take<int>(a.rows);
  }
  if constexpr (C::kShiftA || C::kShiftB) {
    using L = Launch<shift_and_sum_kernel<256>, 256>;
    INT8CUDA_TRY(L::run(ceil_div(a.rows + b.rows, 8), stream, a, b, p.k / 4));
  }

  const int one = 1, zero = 0;  // all-zero bits serve as a float beta too
  if constexpr (C::kFused)
    INT8CUDA_TRY(plan.set(&plan.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias));
  CUBLAS(cublasLtMatmul, plan.handle, &plan.operation, C::kFused ? (const void*)p.scale : &one,
         C::kShiftB ? (const void*)b.shifted : p.b, &plan.weights,
         C::kShiftA ? (const void*)a.shifted : p.a, &plan.activations, &zero, out, &plan.out, out,
         &plan.out, &plan.algorithm, scratch, kCublasWorkspace, stream);
  if constexpr (C::kPass)
    return epilogue_pass<typename C::Epilogue, 4>(p, (int*)out, p.n, {b.sums, a.sums}, stream);
  return nullptr;
}

}  // namespace int8cuda
