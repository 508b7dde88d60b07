/* usage: timer MODEL ROWS COLUMNS. The C side of benchmark_c.py, which explains the method. */
#include <assert.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "int8cuda.h"

enum { kMostInputs = 3, kRounds = 250, kCalls = 20 };

static Int8CudaModel* model;
static cudaStream_t stream;

static void check(Int8CudaStatus status) {
  if (status == INT8CUDA_OK) return;
  fprintf(stderr, "%s\n", int8cuda_error());
  exit(1);
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void print_rounds(const Int8CudaTensor* inputs, const Int8CudaTensor* output) {
  for (int round = 0; round < kRounds; ++round) {
    const double start = microseconds();
    for (int i = 0; i < kCalls; ++i) check(int8cuda_run(model, inputs, output, stream, 0));
    assert(!cudaStreamSynchronize(stream));
    printf("%f ", (microseconds() - start) / kCalls);
  }
  puts("");
}

static Int8CudaTensor on_gpu(Int8CudaTensor tensor, size_t bytes) {
  const void* values = tensor.data;
  assert(!cudaMalloc(&tensor.data, bytes));
  assert(!cudaMemcpy(tensor.data, values, bytes, cudaMemcpyHostToDevice));
  tensor.on_host = 0;
  return tensor;
}

int main(int argc, char** argv) {
  assert(argc == 4);
  check(int8cuda_open(argv[1], 0, 0, &model));
  assert(int8cuda_input_count(model) <= kMostInputs && int8cuda_output_count(model) == 1);
  assert(!cudaStreamCreate(&stream));

  const int rows = atoi(argv[2]), columns = atoi(argv[3]);
  Int8CudaTensor host[kMostInputs], gpu[kMostInputs], host_output;
  for (int i = 0; i < int8cuda_input_count(model); ++i) {
    const size_t bytes = (size_t)rows * columns * int8cuda_input(model, i)->element_bytes;
    host[i] = (Int8CudaTensor){malloc(bytes), 1, 2, {rows, columns}};
    assert(fread(host[i].data, bytes, 1, stdin));
    gpu[i] = on_gpu(host[i], bytes);
  }
  check(int8cuda_output_shapes(model, host, &host_output));
  size_t bytes = int8cuda_output(model, 0)->element_bytes;
  for (int axis = 0; axis < host_output.rank; ++axis) bytes *= host_output.shape[axis];
  assert(!cudaMallocHost(&host_output.data, bytes));  // as the arrays that Python returns are
  host_output.on_host = 1;
  const Int8CudaTensor gpu_output = on_gpu(host_output, bytes);

  print_rounds(gpu, &gpu_output);
  print_rounds(host, &host_output);
  assert(fwrite(host_output.data, bytes, 1, stdout));
  assert(!cudaMemcpy(host_output.data, gpu_output.data, bytes, cudaMemcpyDeviceToHost));
  assert(fwrite(host_output.data, bytes, 1, stdout));
  int8cuda_close(model);
}
