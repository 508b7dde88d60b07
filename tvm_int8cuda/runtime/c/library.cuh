// libint8cuda.so. It opens a compiled file, and leaves the rest to the executor inside that file.
#pragma once
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "../executor/interface.h"
#include "compiled_file.cuh"

#define INT8CUDA_FIND(library, function) \
  reinterpret_cast<decltype(function)*>(dlsym(library, #function))

struct Int8CudaModel {
  ~Int8CudaModel() {
    if (executor) INT8CUDA_FIND(library, int8cuda_executor_close)(executor);
    if (library) dlclose(library);
  }

  void* library = nullptr;
  Int8CudaExecutor* executor = nullptr;
  const Int8CudaInfo* tensors;
  int inputs, outputs;
  decltype(int8cuda_executor_output_shapes)* output_shapes;
  decltype(int8cuda_executor_call)* call;
  decltype(int8cuda_executor_error)* error;
};

namespace int8cuda {

static thread_local char last_error[1024];

static Int8CudaStatus fail(Int8CudaStatus status, const char* text) {
  return snprintf(last_error, sizeof last_error, "%s", text), status;
}

static Int8CudaStatus relayed(const Int8CudaModel* model, Int8CudaStatus status) {
  return status ? fail(status, model->error()) : status;
}

static Int8CudaStatus null_argument() {
  return fail(INT8CUDA_BAD_ARGUMENT, "an argument is null.");
}

struct Device {
  explicit Device(int index) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver || INT8CUDA_FIND(driver, cuInit)(0))
      throw Failure{INT8CUDA_WRONG_GPU, "no NVIDIA GPU or driver was found."};
    CUdevice handle;
    if (INT8CUDA_FIND(driver, cuDeviceGet)(&handle, index))
      throw Failure{INT8CUDA_WRONG_GPU, "there is no GPU " + std::to_string(index) + "."};
    const auto ask = [&](CUdevice_attribute key) {
      int answer = 0;
      return INT8CUDA_FIND(driver, cuDeviceGetAttribute)(&answer, key, handle), answer;
    };
    arch = 10 * ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    shared_bytes = ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    // Never released, as the caller's memory may be in it.
    if (INT8CUDA_FIND(driver, cuDevicePrimaryCtxRetain)(&context, handle))
      throw Failure{INT8CUDA_CUDA_ERROR, "the GPU is busy, or has no memory left."};
  }

  int arch, shared_bytes;
  CUcontext context;
};

// As `best_build` in runtime/builds.py.
static const Build& best_build(const CompiledFile& file, const Device& device) {
  const Build* best = nullptr;
  std::string held;
  for (const Build& each : file.builds) {
    held += "sm_" + std::to_string(each.arch) + ", ";
    const bool runs = each.arch / 10 == device.arch / 10 && each.arch <= device.arch;
    if (runs && each.shared_bytes <= device.shared_bytes && (!best || each.arch > best->arch))
      best = &each;
  }
  const std::string here = "sm_" + std::to_string(device.arch);
  if (!best)
    throw Failure{INT8CUDA_WRONG_GPU, "the model was compiled for " + held + "and this GPU is " +
                                          here + ". Compile it with --arch " + here + "."};
  if (best->needs_relay)
    throw Failure{INT8CUDA_BAD_FILE, "the model has kernels of TVM 0.19. Compile it with today's."};
  return *best;
}

static void* load_library(const CompiledFile& file, const Build& build) {
  // TVM's own kernels report their errors through this, if the bundle has it.
  dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_GLOBAL | RTLD_NOLOAD);
  const int copy = memfd_create("int8cuda", MFD_CLOEXEC);
  bool written = copy >= 0 && !ftruncate(copy, build.library_bytes);
  for (const Build::Extent& x : build.extents)
    written = written && pwrite(copy, &file.contents[x.in_file], x.bytes, x.in_library) == x.bytes;
  // The path is spelled in a new way each time, or the loader might hand back an earlier library.
  static std::atomic<uint64_t> opened;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++opened; bits; bits /= 2) path += bits % 2 ? "./" : ".//";
  void* library = written ? dlopen((path + std::to_string(copy)).c_str(), RTLD_LAZY) : nullptr;
  const std::string cause = library ? "" : written ? dlerror() : strerror(errno);
  close(copy);
  if (!library) throw Failure{INT8CUDA_BAD_FILE, "cannot load the model's code: " + cause};
  return library;
}

static Int8CudaModel* open(const char* path, int index, int workspaces) {
  const CompiledFile file(path);
  const Device device(index);
  const Build& build = best_build(file, device);
  auto model = std::make_unique<Int8CudaModel>();
  void* library = model->library = load_library(file, build);
  model->output_shapes = INT8CUDA_FIND(library, int8cuda_executor_output_shapes);
  model->call = INT8CUDA_FIND(library, int8cuda_executor_call);
  model->error = INT8CUDA_FIND(library, int8cuda_executor_error);
  std::vector<const void*> weights;
  for (int64_t offset : build.weights) weights.push_back(&file.contents[offset]);
  if (INT8CUDA_FIND(library, int8cuda_executor_open)(device.context, index, workspaces,
                                                     weights.data(), &model->executor))
    throw Failure{INT8CUDA_CUDA_ERROR, model->error()};
  model->tensors = INT8CUDA_FIND(library, int8cuda_executor_tensors)(
      model->executor, &model->inputs, &model->outputs);
  return model.release();
}

}  // namespace int8cuda

int int8cuda_version() { return INT8CUDA_VERSION; }

const char* int8cuda_error() { return int8cuda::last_error; }

Int8CudaStatus int8cuda_open(const char* path, int device, int workspaces, Int8CudaModel** model) {
  if (!path || !model) return int8cuda::null_argument();
  *model = nullptr;
  if (workspaces < 0) return int8cuda::fail(INT8CUDA_BAD_ARGUMENT, "workspaces is negative.");
  try {
    return *model = int8cuda::open(path, device, workspaces ? workspaces : 4), INT8CUDA_OK;
  } catch (const int8cuda::Failure& failure) {
    return int8cuda::fail(failure.status, failure.text.c_str());
  } catch (const std::exception& error) {
    return int8cuda::fail(INT8CUDA_CUDA_ERROR, error.what());
  }
}

void int8cuda_close(Int8CudaModel* model) {
  if (!model) return;
  // CUDA tells the executor of a graph's end a little later, from a thread of its own.
  const auto is_in_a_graph = INT8CUDA_FIND(model->library, int8cuda_executor_is_in_a_graph);
  for (int waits = 0; is_in_a_graph(model->executor); usleep(1000))
    if (++waits > 100) return;
  delete model;
}

int int8cuda_input_count(const Int8CudaModel* model) { return model ? model->inputs : 0; }
int int8cuda_output_count(const Int8CudaModel* model) { return model ? model->outputs : 0; }

const Int8CudaInfo* int8cuda_input(const Int8CudaModel* model, int index) {
  return model && index >= 0 && index < model->inputs ? &model->tensors[index] : nullptr;
}

const Int8CudaInfo* int8cuda_output(const Int8CudaModel* model, int index) {
  const bool exists = model && index >= 0 && index < model->outputs;
  return exists ? &model->tensors[model->inputs + index] : nullptr;
}

Int8CudaStatus int8cuda_output_shapes(const Int8CudaModel* model, const Int8CudaTensor* inputs,
                                      Int8CudaTensor* outputs) {
  if (!model || !inputs || !outputs) return int8cuda::null_argument();
  return int8cuda::relayed(model, model->output_shapes(model->executor, inputs, outputs));
}

Int8CudaStatus int8cuda_run(Int8CudaModel* model, const Int8CudaTensor* inputs,
                            const Int8CudaTensor* outputs, void* stream, int wait) {
  if (!model || !inputs || !outputs) return int8cuda::null_argument();
  return int8cuda::relayed(model, model->call(model->executor, inputs, outputs, stream, wait));
}

Int8CudaStatus int8cuda_earlier_error(Int8CudaModel* model) {
  if (!model) return int8cuda::null_argument();
  Int8CudaRequest request = {0, 0, model->executor};
  const bool found = INT8CUDA_FIND(model->library, int8cuda_executor_take_fault)(&request);
  return int8cuda::relayed(model, found ? INT8CUDA_BAD_VALUE : INT8CUDA_OK);
}
