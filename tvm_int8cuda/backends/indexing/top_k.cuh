// The places of each row's best values. A block takes a row.
#pragma once
#include "best.cuh"

namespace int8cuda {

// A row sorts kRoom keys: in shared memory if kInShared, and else in the workspace.
template <class Bits, Number kKind, bool kSmallest, int kThreads, int kRoom, bool kInShared>
__global__ __launch_bounds__(kThreads) void top_k_kernel(const Bits* x, int64_t* out,
                                                         void* workspace, int length, int k) {
  using Key = typename Keys<Bits>::Key;
  __shared__ Selection selection;
  __shared__ Key near[kInShared ? kRoom : 1];
  const int64_t row = blockIdx.x;
  Key* best = kInShared ? near : static_cast<Key*>(workspace) + row * kRoom;
  const Keys<Bits> keys(length);
  const auto key_at = [&](int i) {
    const Bits value = ordered<kKind>(x[row * length + i]);
    return keys.of(kSmallest ? Bits(~value) : value, i);
  };
  await_inputs();
  find_best<kThreads>(key_at, length, keys.bits(), k, best, selection);
  for (int i = threadIdx.x; i < k; i += kThreads) out[row * k + i] = keys.place(best[i]);
}

template <class Bits, Number kKind, bool kSmallest, int kThreads, int kRoom, bool kInShared>
Status top_k(const Arguments& a, void* workspace, Stream stream) {
  if (a.k > a.length || a.k > kRoom) return "TopK wants more values than there are";
  return Launch<top_k_kernel<Bits, kKind, kSmallest, kThreads, kRoom, kInShared>, kThreads>::run(
      a.k ? a.rows : 0, stream, (const Bits*)a.x, (int64_t*)a.out, workspace, int(a.length),
      int(a.k));
}

}  // namespace int8cuda
