// All time steps of an LSTM, a GRU or a plain RNN, in fp32: see problems/kinds/recurrence.py.
// A cluster takes four sequences in one direction. Each of its blocks keeps the weights of some
// hidden units, and after each time step hands their state to the others. The weights' first rows
// are in registers, the next in shared memory, and any others are read through the cache.
#pragma once
#include <cooperative_groups.h>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

enum Cell { kLstm, kGru, kGruResetFirst, kTanh, kRelu };  // as GATES lists them
constexpr int kSequences = 4;

struct RecurrenceOperands {
  const float* gates;
  const float4* weights;
  const float* terms;
  const int* lengths;
  const float *first_h, *first_c;
  float *out, *last_h, *last_c;
  int length, batch;
};

// Counts the bytes that a cluster's blocks send to this one. Unlike the cluster's own barrier, it
// needs no fence.
struct Inbox {
  uint64_t barrier;

  __device__ static uint32_t address(const void* own) { return __cvta_generic_to_shared(own); }

  __device__ static uint32_t address(const void* own, int block) {
    uint32_t theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(address(own)), "r"(block));
    return theirs;
  }

  __device__ void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(this)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void send(int block, float* to, float value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            address(to, block)),
        "r"(__float_as_uint(value)), "r"(address(this, block))
        : "memory");
  }

  __device__ void wait(int phase) {
    for (int is_full = 0; !is_full;)
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
          : "=r"(is_full)
          : "r"(address(this)), "r"(phase)
          : "memory");
  }
};

template <class C>
struct RecurrenceShared {
  static constexpr int kAfterReset = 2;            // the other two states take turns
  float4 states[3][C::kHidden];                    // of the four sequences
  float4 sums[C::kSlices][kSequences][C::kUnits];  // of the four gates
  Inbox inboxes[2];                                // of the states that take turns
  // C::kHeldRows x C::kUnits weights follow.
  static constexpr int kKeptRows = C::kKept * C::kSlices;
  using Kept = float4[C::kKept ? C::kKept : 1];
  static_assert(!C::kKept || C::kSlices * C::kUnits <= C::kThreads, "a thread has one slice");

  __device__ float4* weights() { return reinterpret_cast<float4*>(this + 1); }

  __device__ static void sync_cluster() {
#if __CUDA_ARCH__ >= 900
    if constexpr (C::kCluster > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  __device__ void share(int state, int unit, int sequence, float value) {
    float* own = reinterpret_cast<float*>(&states[state][unit]) + sequence;
#if __CUDA_ARCH__ >= 900
    if constexpr (C::kCluster > 1) {
#pragma unroll
      for (int block = 0; block < C::kCluster; ++block)
        *cooperative_groups::this_cluster().map_shared_rank(own, block) = value;
      return;
    }
#endif
    *own = value;
  }

  __device__ void send(int state, int unit, int sequence, float value) {
#pragma unroll
    for (int block = 0; block < C::kCluster; ++block)
      inboxes[state].send(block, &states[state][unit].x + sequence, value);
  }

  // Leaves in `sums` the product of a state with this block's `units` columns of the weights.
  __device__ void multiply(int state, const Kept& kept, const float4* all_weights, int units) {
    for (int item = threadIdx.x; item < C::kSlices * C::kUnits; item += C::kThreads) {
      const int slice = item / C::kUnits, unit = item % C::kUnits;
      if (unit >= units) continue;
      float4 total[kSequences] = {};
      const auto add = [&](int k, const float4 w) {
        const float4 four = states[state][k];
        const float h[kSequences] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int s = 0; s < kSequences; ++s) {
          total[s].x += h[s] * w.x, total[s].y += h[s] * w.y;
          total[s].z += h[s] * w.z, total[s].w += h[s] * w.w;
        }
      };
#pragma unroll
      for (int i = 0; i < C::kKept; ++i) add(i * C::kSlices + slice, kept[i]);
#pragma unroll 8
      for (int k = kKeptRows + C::kHeldRows + slice; k < C::kHidden; k += C::kSlices)
        add(k, all_weights[k * C::kHidden + unit]);
#pragma unroll 16
      for (int first = 0; first < C::kHeldRows; first += C::kSlices)
        if (const int k = first + slice; C::kHeldRows % C::kSlices == 0 || k < C::kHeldRows)
          add(kKeptRows + k, weights()[k * C::kUnits + unit]);
#pragma unroll
      for (int s = 0; s < kSequences; ++s) sums[slice][s][unit] = total[s];
    }
    __syncthreads();
  }

  __device__ float4 sum(int sequence, int unit) const {
    float4 total = {};
#pragma unroll
    for (int slice = 0; slice < C::kSlices; ++slice) {
      const float4 part = sums[slice][sequence][unit];
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    return total;
  }
};

__device__ inline float logistic(float x) { return 1 / (1 + expf(-x)); }

// One hidden unit of one sequence. A thread keeps the same ones throughout.
struct Neuron {
  bool exists, live;
  int sequence, place, unit, length, time;
  float h, c, terms[3], x[4];
};

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             C::kOccupancy) void recurrence_kernel(const RecurrenceOperands p) {
  using Shared = RecurrenceShared<C>;
  extern __shared__ float4 recurrence_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(recurrence_memory);
  constexpr int kHidden = C::kHidden, kNeurons = ceil_div(kSequences * C::kUnits, C::kThreads);
  const int cluster = blockIdx.x / C::kCluster, way = cluster % C::kDirections;
  const int first_row = cluster / C::kDirections * kSequences;
  const int first_unit = blockIdx.x % C::kCluster * C::kUnits;
  const int units = min(C::kUnits, kHidden - first_unit);
  const bool reverse = way == 1 || C::kFirstIsReverse;
  const float4* weights = p.weights + int64_t(way) * kHidden * kHidden + first_unit;
  const auto length_of = [&](int row) {
    return row >= p.batch ? 0 : p.lengths ? min(max(p.lengths[row], 0), p.length) : p.length;
  };
  const auto state_at = [&](const Neuron& n) {
    return (int64_t(way) * p.batch + first_row + n.sequence) * kHidden + n.unit;
  };
  const auto token_at = [&](const Neuron& n, int time) {
    return (int64_t(time) * p.batch + first_row + n.sequence) * C::kDirections + way;
  };
  await_inputs();

  for (int i = threadIdx.x; i < C::kHeldRows * C::kUnits; i += C::kThreads)
    if (i % C::kUnits < units)
      shared.weights()[i] = weights[(Shared::kKeptRows + i / C::kUnits) * kHidden + i % C::kUnits];
  typename Shared::Kept kept = {};
  if (const int slice = threadIdx.x / C::kUnits, unit = threadIdx.x % C::kUnits;
      slice < C::kSlices && unit < units) {
#pragma unroll
    for (int i = 0; i < C::kKept; ++i) kept[i] = weights[(i * C::kSlices + slice) * kHidden + unit];
  }
  if constexpr (C::kSends)
    if (threadIdx.x < 2) shared.inboxes[threadIdx.x].open();
  Shared::sync_cluster();  // no block may write to one that has not started
  Neuron neurons[kNeurons] = {};
#pragma unroll
  for (int i = 0; i < kNeurons; ++i) {
    Neuron& n = neurons[i];
    const int item = i * C::kThreads + threadIdx.x;
    n.sequence = item / C::kUnits, n.place = item % C::kUnits, n.unit = first_unit + n.place;
    if (n.sequence >= kSequences || n.place >= units) continue;
    if ((n.exists = first_row + n.sequence < p.batch)) {
      n.length = length_of(first_row + n.sequence);
      n.h = p.first_h ? p.first_h[state_at(n)] : 0, n.c = p.first_c ? p.first_c[state_at(n)] : 0;
#pragma unroll
      for (int t = 0; t < 3; ++t) n.terms[t] = p.terms[(way * 3 + t) * kHidden + n.unit];
      for (int time = n.length; time < p.length; ++time)
        p.out[token_at(n, time) * kHidden + n.unit] = 0;
    }
    // A sequence that has ended, or does not exist, is still multiplied, and so needs numbers.
    for (int state = 0; state < 3; ++state) shared.share(state, n.unit, n.sequence, n.h);
  }
  int longest = 0;
  for (int s = 0; s < kSequences; ++s) longest = max(longest, length_of(first_row + s));
  Shared::sync_cluster();

  for (int done = 0; done < longest; ++done) {
#pragma unroll
    for (Neuron& n : neurons) {  // these loads are under way during the product
      n.live = done < n.length, n.time = reverse ? n.length - 1 - done : done;
#pragma unroll
      for (int g = 0; g < C::kGates; ++g)
        if (n.live) n.x[g] = p.gates[(token_at(n, n.time) * C::kGates + g) * kHidden + n.unit];
    }
    shared.multiply(done % 2, kept, weights, units);
    if constexpr (C::kCell == kGruResetFirst) {
#pragma unroll
      for (Neuron& n : neurons) {
        if (!n.live) continue;
        const float4 s = shared.sum(n.sequence, n.place);
        n.x[0] += s.x;
        shared.share(Shared::kAfterReset, n.unit, n.sequence, logistic(n.x[1] + s.y) * n.h);
      }
      Shared::sync_cluster();
      shared.multiply(Shared::kAfterReset, kept, weights, units);
    }
#pragma unroll
    for (Neuron& n : neurons) {
      if (!n.live) continue;
      const float4 s = shared.sum(n.sequence, n.place);
      if constexpr (C::kCell == kLstm) {
        const float input = logistic(n.x[0] + s.x + n.terms[0] * n.c);
        n.c = logistic(n.x[2] + s.z + n.terms[2] * n.c) * n.c + input * tanhf(n.x[3] + s.w);
        n.h = logistic(n.x[1] + s.y + n.terms[1] * n.c) * tanhf(n.c);
      } else if constexpr (C::kCell == kGru || C::kCell == kGruResetFirst) {
        const float z = logistic(C::kCell == kGru ? n.x[0] + s.x : n.x[0]);
        const float reset = C::kCell == kGru ? logistic(n.x[1] + s.y) : 1;
        n.h = (1 - z) * tanhf(n.x[2] + reset * (s.z + n.terms[0])) + z * n.h;
      } else {
        const float total = n.x[0] + s.x;
        n.h = C::kCell == kTanh ? tanhf(total) : total < 0 ? 0 : total;
      }
      if constexpr (!C::kSends) shared.share(1 - done % 2, n.unit, n.sequence, n.h);
    }
    if constexpr (C::kSends) {
      // No block can send this state again before it has this block's part of the next one.
      const int next = 1 - done % 2;
      if (threadIdx.x == 0) shared.inboxes[next].expect(sizeof(shared.states[0]));
#pragma unroll
      for (const Neuron& n : neurons)
        if (n.sequence < kSequences && n.place < units) shared.send(next, n.unit, n.sequence, n.h);
      shared.inboxes[next].wait(done / 2 % 2);
    } else {
      Shared::sync_cluster();
    }
#pragma unroll
    for (const Neuron& n : neurons)  // before the barrier, it would wait for these stores
      if (n.live) p.out[token_at(n, n.time) * kHidden + n.unit] = n.h;
  }

#pragma unroll
  for (const Neuron& n : neurons) {
    if (n.exists) p.last_h[state_at(n)] = n.length ? n.h : 0;
    if (n.exists && C::kCell == kLstm) p.last_c[state_at(n)] = n.length ? n.c : 0;
  }
}

template <class C, int kDeclaredBytes>
Status recurrence(const Arguments& a, void*, Stream stream) {
  constexpr int kBytes = sizeof(RecurrenceShared<C>) + sizeof(float4) * C::kHeldRows * C::kUnits;
  const RecurrenceOperands p = {(float*)a.gates, (float4*)a.weights, (float*)a.terms,
                                (int*)a.lengths, (float*)a.first_h,  (float*)a.first_c,
                                (float*)a.out,   (float*)a.last_h,   (float*)a.last_c,
                                int(a.length),   int(a.batch)};
  const int64_t clusters = int64_t(ceil_div(p.batch, kSequences)) * C::kDirections;
  return Launch<recurrence_kernel<C>, C::kThreads, kBytes, kDeclaredBytes, C::kCluster>::run(
      clusters * C::kCluster, stream, p);
}

}  // namespace int8cuda
