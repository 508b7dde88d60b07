// How the blocks that hold parts of the same rows exchange their partial statistics. They wait for
// one another, so they must be resident together.
#pragma once
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "../../toolchain/cuda/launch.cuh"

namespace int8cuda {

// A quad has kRows rows. Each lane looks after one, and the lanes of a row share its parts.
template <int kParts, int kRows>
struct RowShare {
  static_assert(kRows == 2 || kRows == 4, "a quad has one or two fragments");
  static constexpr int kLanes = 4 / kRows, kCount = ceil_div(kParts, kLanes);
  using Parts = float2[kCount];  // zeros past the last part

  __device__ static int row() { return threadIdx.x % kRows; }
  __device__ static int part(int i) { return i * kLanes + threadIdx.x % 4 / kRows; }
  __device__ static bool has_part(int i) { return kParts % kLanes == 0 || part(i) < kParts; }
  __device__ static float total(float x) {
    return kLanes == 1 ? x : x + __shfl_xor_sync(~0u, x, 2);
  }
};

// Memory that all such kernels of a model share. Each word of an entry holds a value and the
// launch's tag, so a reader needs no fence and no flag.
struct Board {
  static constexpr int kMaxParts = 32;  // BOARD_LINES
  struct alignas(16) Entry {
    uint64_t first, second;
  };

  Entry* entries;
  const int* tag;
  int rows;
  bool only_publishes;

  // By the first `threads` threads of every block.
  __device__ void clear(int threads) const {
#pragma unroll 1
    for (int64_t i = blockIdx.x * threads + threadIdx.x; i < int64_t(kMaxParts) * rows;
         i += gridDim.x * threads)
      entries[i] = {};
  }
};

// Through L2, in a cooperative grid.
template <int kParts, int kRows>
class GridExchange {
  using Share = RowShare<kParts, kRows>;

 public:
  static_assert(kParts <= Board::kMaxParts, "each part has its entries");
  struct Shared {
    __device__ void initialize() {}
  };

  __device__ GridExchange(const Board& board, Shared&, int part)
      : board_(board), tag_(uint64_t(*board.tag) << 32), part_(part) {}

  // Returns whether it has set `parts`.
  __device__ bool exchange(float2 own, int row, bool is_live, typename Share::Parts& parts) const {
    Board::Entry* entries = board_.entries + row;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
        "@p st.relaxed.gpu.global.v2.b64 [%0], {%1, %2}; }" ::"l"(entries +
                                                                  int64_t(part_) * board_.rows),
        "l"(tag_ | __float_as_uint(own.x)), "l"(tag_ | __float_as_uint(own.y)),
        "r"(int(is_live && Share::part(0) == 0)));
    if (board_.only_publishes) return false;
    entries += int64_t(Share::part(0)) * board_.rows;
    uint32_t wrong;
    do {
      wrong = 0;
#pragma unroll
      for (int i = 0; i < Share::kCount; ++i) {
        Board::Entry seen = {tag_, tag_};
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
            "@p ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2]; }"
            : "+l"(seen.first), "+l"(seen.second)
            : "l"(entries + int64_t(i * Share::kLanes) * board_.rows),
              "r"(int(is_live && Share::has_part(i))));
        wrong |= ((seen.first ^ tag_) | (seen.second ^ tag_)) >> 32;
        parts[i] = {__uint_as_float(seen.first), __uint_as_float(seen.second)};
      }
    } while (__any_sync(~0u, wrong));
    return true;
  }

 private:
  const Board& board_;
  const uint64_t tag_;  // in the high word
  const int part_;
};

// Through the shared memory of a cluster, whose ranks are the parts. Each warp has barriers of its
// own. It sends again only after it has read, so no block is more than one exchange ahead, and two
// sets of slots are enough. None exits before all that is sent to it has arrived.
template <int kParts, int kRows>
class ClusterExchange {
  using Share = RowShare<kParts, kRows>;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  struct Shared {
    float2 slots[2][4][kParts][8 * kRows];  // by turn, warp, part and row
    uint64_t arrived[2][4];

    __device__ void initialize() {
#pragma unroll
      for (int i = 0; i < 8; ++i) Barrier::init(&arrived[i / 4][i % 4], 1);
    }
  };

  __device__ ClusterExchange(const Board&, Shared& shared, int part)
      : shared_(shared), part_(part) {}

  __device__ bool exchange(float2 own, int, bool, typename Share::Parts& parts) {
    const int warp = threadIdx.x / 32 % 4, row = threadIdx.x % 32 / 4 * kRows + Share::row();
    auto& slots = shared_.slots[done_ % 2][warp];
    uint64_t* arrived = &shared_.arrived[done_ % 2][warp];
    if (threadIdx.x % 32 == 0) Barrier::arrive_and_expect_tx(arrived, sizeof slots);
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      if (!Share::has_part(i)) break;
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
              "r"(in_block(Share::part(i), &slots[part_][row])),
          "f"(own.x), "f"(own.y), "r"(in_block(Share::part(i), arrived))
          : "memory");
    }
    Barrier::wait(arrived, done_++ / 2 % 2);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i)
      parts[i] = Share::has_part(i) ? slots[Share::part(i)][row] : float2{};
    return true;
  }

 private:
  __device__ static uint32_t in_block(int rank, const void* mine) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(mine), rank);
  }

  Shared& shared_;
  const int part_;
  unsigned done_ = 0;
};

}  // namespace int8cuda
