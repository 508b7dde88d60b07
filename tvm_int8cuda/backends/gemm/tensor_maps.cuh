// TMA descriptors for the Hopper GEMM's operands. Tiles are kDepth bytes deep, 64 or 128, with
// the swizzle of that size.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include "../include/product.cuh"

namespace int8cuda {

template <int kDepth>
constexpr auto kSwizzle = kDepth == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;

// Looked up at run time, so that linking needs no driver.
template <class Function>
Function* driver_function(const char* name) {
  static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver ? reinterpret_cast<Function*>(dlsym(driver, name)) : nullptr;
}

constexpr Status kNoTensorMaps = "the NVIDIA driver has no TMA support; update it";

template <int kDepth>
Status encode_tiled(CUtensorMap* map, const void* data, int rank, const cuuint64_t* extents,
                    const cuuint64_t* strides, const cuuint32_t* box) {
  static auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  if (!encode) return kNoTensorMaps;
  const cuuint32_t element_strides[] = {1, 1, 1, 1, 1};
  CUresult result =
      encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, rank, const_cast<void*>(data), extents, strides,
             box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle<kDepth>,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused a TMA descriptor";
}

template <int kDepth>
Status map_rows(CUtensorMap* map, const void* data, cuuint64_t rows, cuuint64_t k,
                cuuint32_t tile_rows) {
  const cuuint64_t extents[] = {k, rows}, strides[] = {k};
  const cuuint32_t box[] = {kDepth, tile_rows};
  return encode_tiled<kDepth>(map, data, 2, extents, strides, box);
}

// Walks the rows in the order of shuffled_column<run>.
template <int kDepth>
Status map_shuffled_rows(CUtensorMap* map, const void* data, cuuint64_t rows, cuuint64_t k,
                         cuuint32_t tile_rows, cuuint32_t run) {
  const cuuint64_t extents[] = {k, 2, 4, run / 2, rows / (4 * run)};
  const cuuint64_t strides[] = {k, run * k, 2 * k, 4 * run * k};
  const cuuint32_t box[] = {kDepth, 2, 4, run / 2, tile_rows / (4 * run)};
  return encode_tiled<kDepth>(map, data, 5, extents, strides, box);
}

// One filter tap's pixels, for `tile_rows` consecutive output positions.
template <int kDepth>
Status map_patches(CUtensorMap* map, const void* data, const Window& w, int tile_rows,
                   cuuint64_t channels, cuuint64_t pixel_bytes) {
  static auto encode =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  if (!encode) return kNoTensorMaps;
  const cuuint64_t extents[] = {channels, cuuint64_t(w.width), cuuint64_t(w.height),
                                cuuint64_t(w.images)};
  const cuuint64_t strides[] = {pixel_bytes, pixel_bytes * w.width,
                                pixel_bytes * w.width * w.height};
  const int lower[] = {-w.left, -w.top};
  const int upper[] = {w.right - (w.columns - 1) * w.dilation_x,
                       w.bottom - (w.rows - 1) * w.dilation_y};
  const cuuint32_t element_strides[] = {1, cuuint32_t(w.stride_x), cuuint32_t(w.stride_y), 1};
  CUresult result = encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, const_cast<void*>(data), extents,
                           strides, lower, upper, kDepth, tile_rows, element_strides,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle<kDepth>,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused an im2col TMA descriptor";
}

}  // namespace int8cuda
