/* The executor's C interface, which every compiled file exports. Its callers are interface.py and
 * c/library.cuh.
 *
 * Threads may share an executor. No exception leaves these functions, and each leaves the thread's
 * current GPU as it was. Compiled files hold this layout, so a change needs a new file format. */
#pragma once
#include "../c/int8cuda.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct Int8CudaExecutor Int8CudaExecutor;

typedef enum {
  INT8CUDA_FAILED = -1, /* int8cuda_executor_error has the cause */
  INT8CUDA_DONE,
  INT8CUDA_DONE_AFTER_FAULT, /* this call is fine, and int8cuda_executor_take_fault has news */
  INT8CUDA_FAULT,            /* in this call, which waited */
  INT8CUDA_NEEDS_WORKSPACE,  /* the stream is being captured: call again with a workspace */
  INT8CUDA_CAPTURED          /* keep the executor open while int8cuda_executor_is_in_a_graph */
} Int8CudaOutcome;

#define INT8CUDA_NO_STREAM (-1) /* run on a stream of the executor's, and wait for the end */

/* A call also waits if an output is on the host, or if it can fault and an output has no NaN. */
enum { INT8CUDA_ANY_ON_HOST = 1, INT8CUDA_WAIT = 2, INT8CUDA_OWN_WORKSPACE = 4 };

typedef struct {
  /* Set for a fault: an index and its table's rows, or -1 rows for an overflow of fp16. */
  int64_t fault_table_rows, fault_index;
  Int8CudaExecutor* executor;
  int64_t stream;
  char* workspace;
  int64_t flags;
  /* The symbols' values, then the addresses of the inputs and outputs. If ANY_ON_HOST, each
   * tensor's size in bytes follows, with 0 for those on the GPU. */
  int64_t rest[];
} Int8CudaRequest;

/* Copies the weights from the host to the GPU whose primary context this is. Up to `workspaces`
 * calls then run at once. */
Int8CudaOutcome int8cuda_executor_open(void* context, int device, int workspaces,
                                       const void* const* weights, Int8CudaExecutor** opened);
void int8cuda_executor_close(Int8CudaExecutor* executor);

/* `shapes` holds each input's rank and then its sizes. `sizes` gets the symbols' values, and then
 * the sizes of all the outputs. */
Int8CudaStatus int8cuda_executor_sizes(const Int8CudaExecutor* executor, const int64_t* shapes,
                                       int64_t* sizes);

Int8CudaOutcome int8cuda_executor_run(Int8CudaRequest* request);

/* Gives INT8CUDA_FAULT once for each fault of a call that did not wait. With INT8CUDA_WAIT, it
 * first waits for such calls to end. */
Int8CudaOutcome int8cuda_executor_take_fault(Int8CudaRequest* request);

/* Runs the commands in order, and times each by itself. All tensors must be on the GPU. */
Int8CudaOutcome int8cuda_executor_profile(Int8CudaRequest* request,
                                          void (*report)(const char* name, double seconds));

int int8cuda_executor_is_in_a_graph(const Int8CudaExecutor* executor);

int64_t int8cuda_executor_workspace_bytes(const Int8CudaExecutor* executor);

/* For the functions of int8cuda.h. The first gives the inputs and then the outputs. */
const Int8CudaInfo* int8cuda_executor_tensors(const Int8CudaExecutor* executor, int* inputs,
                                              int* outputs);
Int8CudaStatus int8cuda_executor_output_shapes(const Int8CudaExecutor* executor,
                                               const Int8CudaTensor* inputs,
                                               Int8CudaTensor* outputs);
Int8CudaStatus int8cuda_executor_call(Int8CudaExecutor* executor, const Int8CudaTensor* inputs,
                                      const Int8CudaTensor* outputs, void* stream, int wait);

/* The cause of this thread's latest failure. */
const char* int8cuda_executor_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
