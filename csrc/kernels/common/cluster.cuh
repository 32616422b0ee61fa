// Messages between the blocks of a cluster, on sm_90 and newer. A full cluster barrier would also
// wait for each thread's stores to global memory, so the receiver counts arriving bytes instead.
#pragma once

#include "common/launch.cuh"
#include "common/memory.cuh"

namespace syncnorm::kernels {

// Counts the bytes that reach a block. It lies at the same place in every block's shared memory.
struct Mbarrier {
  uint64_t barrier;

  // One thread calls this; then every thread calls cluster_arrive, and later cluster_wait.
  __device__ void init() {
    SYNCNORM_SM90_ASM("mbarrier.init.shared::cta.b64 [%0], 1;", "r"(shared_address(this)));
    SYNCNORM_SM90_ASM("fence.mbarrier_init.release.cluster;");
  }

  // One thread says how many bytes make up the next phase. They may have arrived already.
  __device__ void expect(uint32_t bytes) {
    SYNCNORM_SM90_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
                      "r"(shared_address(this)), "r"(bytes));
  }

  // Writes `value` to block `rank`'s copy of `slot`, and counts it in that block's mbarrier.
  __device__ void send(uint32_t rank, float2* slot, float2 value) {
    SYNCNORM_SM90_ASM(
        "{ .reg .b32 slot, bar;\n"
        "mapa.shared::cluster.u32 slot, %0, %2;\n"
        "mapa.shared::cluster.u32 bar, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [slot], {%3, %4}, [bar];"
        "}",
        "r"(shared_address(slot)), "r"(shared_address(this)), "r"(rank), "f"(value.x),
        "f"(value.y));
  }

  __device__ void send(uint32_t rank, float4* slot, float4 value) {
    SYNCNORM_SM90_ASM(
        "{ .reg .b32 slot, bar;\n"
        "mapa.shared::cluster.u32 slot, %0, %2;\n"
        "mapa.shared::cluster.u32 bar, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [slot], "
        "{%3, %4, %5, %6}, [bar]; }",
        "r"(shared_address(slot)), "r"(shared_address(this)), "r"(rank), "f"(value.x), "f"(value.y),
        "f"(value.z), "f"(value.w));
  }

  // Waits for the phase with this number, counted from 0.
  __device__ void await(uint32_t phase) {
#if __CUDA_ARCH__ >= 900
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(phase % 2)
          : "memory");
    }
#endif
  }
};

// A barrier for some of a block's warps, with `threads` in all. Barrier 0 is __syncthreads's.
__device__ inline void sync_warps(unsigned barrier, unsigned threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void cluster_arrive() { SYNCNORM_SM90_ASM("barrier.cluster.arrive.relaxed;"); }

// After this, every block of the cluster is running and its mbarriers are initialised.
__device__ inline void cluster_wait() { SYNCNORM_SM90_ASM("barrier.cluster.wait;"); }

}  // namespace syncnorm::kernels
