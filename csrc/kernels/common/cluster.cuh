// Messages between the blocks of a cluster, on sm_90 and newer. A full cluster barrier would also
// wait for each thread's stores to global memory, so the receiver counts arriving bytes instead.
#pragma once

#include <cuda_runtime.h>

#include "common/memory.cuh"

namespace syncnorm::kernels {

// Counts the bytes that reach a block. Lives in shared memory, at the same place in every block.
struct Mailbox {
  uint64_t barrier;

  // One thread opens it; then every thread calls announce_mailboxes, and later await_mailboxes.
  __device__ void open() {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  // One thread says how many bytes make up the next delivery. They may have arrived already.
  __device__ void expect(uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
#endif
  }

  // Writes `value` to block `rank`'s copy of `slot`, and counts it in that block's mailbox.
  __device__ void send(uint32_t rank, float2* slot, float2 value) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .b32 slot, box;\n"
        "mapa.shared::cluster.u32 slot, %0, %2;\n"
        "mapa.shared::cluster.u32 box, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [slot], {%3, %4}, [box];"
        "}" ::"r"(shared_address(slot)),
        "r"(shared_address(this)), "r"(rank), "f"(value.x), "f"(value.y)
        : "memory");
#endif
  }

  __device__ void send(uint32_t rank, float4* slot, float4 value) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .b32 slot, box;\n"
        "mapa.shared::cluster.u32 slot, %0, %2;\n"
        "mapa.shared::cluster.u32 box, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [slot], "
        "{%3, %4, %5, %6}, [box]; }" ::"r"(shared_address(slot)),
        "r"(shared_address(this)), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
        : "memory");
#endif
  }

  // Waits for the delivery with this number, counted from 0.
  __device__ void await(uint32_t delivery) {
#if __CUDA_ARCH__ >= 900
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(delivery % 2)
          : "memory");
    }
#endif
  }
};

__device__ inline void announce_mailboxes() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

// After this, every block of the cluster is running and its mailboxes are open.
__device__ inline void await_mailboxes() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

}  // namespace syncnorm::kernels
