/* usage: client MODEL ROWS COLUMNS OUTPUT. Calls an encoder from four threads, and then wrongly. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "int8cuda.h"

static Int8CudaModel* model;
static Int8CudaTensor inputs[3], first;
static size_t bytes = sizeof(float);

static void* repeat(void* unused) {
  Int8CudaTensor output = first;
  output.data = malloc(bytes);
  for (int i = 0; i < 50; ++i) {
    memset(output.data, 0, bytes);
    assert(int8cuda_run(model, inputs, &output, INT8CUDA_OWN_STREAM, 0) == INT8CUDA_OK);
    assert(!memcmp(output.data, first.data, bytes));
  }
  return unused;
}

static void show(Int8CudaStatus status) { printf("%d %s\n", status, int8cuda_error()); }

int main(int argc, char** argv) {
  assert(argc == 5 && int8cuda_version() == INT8CUDA_VERSION);
  assert(int8cuda_open(argv[1], 0, 0, &model) == INT8CUDA_OK);
  const int rows = atoi(argv[2]), columns = atoi(argv[3]);
  for (int i = 0; i < int8cuda_input_count(model); ++i) {
    const Int8CudaInfo* info = int8cuda_input(model, i);
    printf("%s %s %ld %ld\n", info->name, info->dtype, info->shape[1], info->limits[1]);
    int64_t* values = calloc(rows * columns, sizeof *values);
    for (int j = 0; j < rows * columns; ++j) values[j] = i ? 1 : j % 50;
    inputs[i] = (Int8CudaTensor){values, 1, 2, {rows, columns}};
  }
  assert(!int8cuda_input(model, 3) && !int8cuda_output(model, -1));
  assert(int8cuda_output_shapes(model, inputs, &first) == INT8CUDA_OK);
  for (int axis = 0; axis < first.rank; ++axis) bytes *= first.shape[axis];
  first.data = malloc(bytes), first.on_host = 1;
  assert(int8cuda_run(model, inputs, &first, NULL, 0) == INT8CUDA_OK);
  FILE* file = fopen(argv[4], "wb");
  assert(fwrite(first.data, bytes, 1, file) && !fclose(file));

  pthread_t threads[4];
  for (int i = 0; i < 4; ++i) pthread_create(&threads[i], NULL, repeat, NULL);
  for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);

  *(int64_t*)inputs[0].data = 1 << 20;
  show(int8cuda_run(model, inputs, &first, NULL, 0));
  assert(int8cuda_earlier_error(model) == INT8CUDA_OK);
  first.shape[0] += 1;
  show(int8cuda_run(model, inputs, &first, NULL, 0));
  inputs[0].shape[1] = 1 << 20;
  show(int8cuda_run(model, inputs, &first, NULL, 0));
  show(int8cuda_run(model, NULL, &first, NULL, 0));
  int8cuda_close(model);
}
