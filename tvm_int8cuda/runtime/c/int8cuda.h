/* Runs a model that tvm-int8cuda has compiled. Link with -lint8cuda, from `tvm-int8cuda bundle`.
 *
 * Threads may share a model. No exception leaves these functions, and each leaves the thread's
 * current GPU as it was. */
#ifndef INT8CUDA_H
#define INT8CUDA_H
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define INT8CUDA_VERSION 1 /* of this interface. Later ones only add to it. */
#define INT8CUDA_MAX_RANK 8
#define INT8CUDA_OWN_STREAM ((void*)-1) /* a stream of the model's. Such a call always waits. */

/* After any but INT8CUDA_OK, int8cuda_error gives the cause and the cure. */
typedef enum {
  INT8CUDA_OK,
  INT8CUDA_BAD_FILE,     /* missing, damaged, or of another format */
  INT8CUDA_WRONG_GPU,    /* no driver, no such GPU, or none that the file was compiled for */
  INT8CUDA_BAD_ARGUMENT, /* such as a shape that the model does not take */
  INT8CUDA_BAD_VALUE,    /* an index outside its table, or a value too large for fp16 */
  INT8CUDA_CUDA_ERROR    /* such as a lack of memory */
} Int8CudaStatus;

typedef struct Int8CudaModel Int8CudaModel;

/* An input or an output of a model. It is valid until the model is closed. */
typedef struct {
  const char* name;  /* in UTF-8 */
  const char* dtype; /* as NumPy names it: "int64", "float32"... */
  int element_bytes, rank;
  const int64_t* shape;  /* -1 for a size that is free */
  const int64_t* limits; /* the largest sizes */
} Int8CudaInfo;

/* Contiguous, and of the model's type. On the GPU it must be aligned to 16 bytes. */
typedef struct {
  void* data;
  int on_host, rank;
  int64_t shape[INT8CUDA_MAX_RANK];
} Int8CudaTensor;

/* The library's INT8CUDA_VERSION. */
int int8cuda_version(void);

/* The text of this thread's latest error. */
const char* int8cuda_error(void);

/* Checks the file, and moves its weights to the GPU. Up to `workspaces` calls then run at once; 0
 * means 4. The file is code, so open only one that you trust. */
Int8CudaStatus int8cuda_open(const char* path, int device, int workspaces, Int8CudaModel** model);

/* No thread may be in a call. Destroy the CUDA graphs that captured one first, or the model's
 * memory is never freed, as they use it. */
void int8cuda_close(Int8CudaModel* model);

int int8cuda_input_count(const Int8CudaModel* model);
int int8cuda_output_count(const Int8CudaModel* model);

/* Null if there is no such one. */
const Int8CudaInfo* int8cuda_input(const Int8CudaModel* model, int index);
const Int8CudaInfo* int8cuda_output(const Int8CudaModel* model, int index);

/* Sets each output's rank and shape, from those of the inputs. Both are in the model's order. */
Int8CudaStatus int8cuda_output_shapes(const Int8CudaModel* model, const Int8CudaTensor* inputs,
                                      Int8CudaTensor* outputs);

/* Enqueues a call on a cudaStream_t, which may be under capture. Inputs on the host are copied
 * before it returns. It waits for the results if `wait` is not 0, if an output is on the host, or
 * if a bad value could spoil an integer output. A call that waits gives its own INT8CUDA_BAD_VALUE.
 * One that does not fills its outputs with NaN, or in a graph with an integer type's lowest value.
 */
Int8CudaStatus int8cuda_run(Int8CudaModel* model, const Int8CudaTensor* inputs,
                            const Int8CudaTensor* outputs, void* stream, int wait);

/* Gives INT8CUDA_BAD_VALUE if a call that did not wait has ended so since it was last asked. */
Int8CudaStatus int8cuda_earlier_error(Int8CudaModel* model);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
