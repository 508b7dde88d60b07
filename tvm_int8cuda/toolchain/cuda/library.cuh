// NVIDIA's libraries are opened on first use, so a model needs only those that it calls.
#pragma once
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "launch.cuh"

namespace int8cuda {

// The folder of the library that defines `symbol`; empty if none is loaded.
inline std::string folder_of(const char* symbol) {
  Dl_info info;
  void* address = dlsym(RTLD_DEFAULT, symbol);
  if (!address || !dladdr(address, &info)) return "";
  std::string path = info.dli_fname;
  return path.substr(0, path.rfind('/'));
}

// Tries the loader's own paths, NVIDIA's wheel beside TVM's, then the toolkit.
inline void* open_library(const std::string& soname, const std::string& wheel) {
  const char* home = getenv("CUDA_HOME");
  // TVM's library lies in tvm/lib/ today, and in tvm/ in 0.19.
  const std::string tvm = folder_of("TVMBackendAllocWorkspace");
  const std::string in_wheel = "/nvidia/" + wheel + "/lib/" + soname;
  for (const std::string& path :
       {soname, tvm + "/../.." + in_wheel, tvm + "/.." + in_wheel,
        std::string(home ? home : "/usr/local/cuda") + "/lib64/" + soname}) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
  }
  return nullptr;
}

// Calls a function of the library that the expression `library` opens.
#define INT8CUDA_CALL(library, function)                                                   \
  ([] {                                                                                    \
    static auto* found = reinterpret_cast<decltype(function)*>(dlsym(library, #function)); \
    return found;                                                                          \
  }())

// A status with a text that is put together at run time.
inline Status composed(const std::string& message) {
  thread_local char held[4096];  // a std::string's destructor would keep the library from unloading
  return snprintf(held, sizeof held, "%s", message.c_str()), held;
}

}  // namespace int8cuda
