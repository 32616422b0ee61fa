// Accesses of an exact width between global memory, registers and shared memory.
#pragma once

#include <cstdint>

namespace syncnorm::kernels {

// Hides a pointer's origin, or the compiler would redo its 64-bit arithmetic for each offset.
template <typename T>
__device__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// With no cache hint: bypassing L1 also makes L2 drop the lines first, which costs the next reader.
template <int Bytes>
__device__ void load_words(uint32_t* words, const void* source) {
  if constexpr (Bytes == 32) {
    load_words<16>(words, source);
    load_words<16>(words + 4, static_cast<const char*>(source) + 16);
  } else if constexpr (Bytes == 16) {
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(source));
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(words[0]) : "l"(source));
  } else {
    static_assert(Bytes == 2);
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(words[0]) : "l"(source));
  }
}

// What L2 is to do with the lines that an access touches. It must be the same throughout a warp.
__device__ inline uint64_t l2_policy(bool evict_first) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

// Loads 16 bytes. With `evict_first`, L2 gives them up before other lines.
__device__ inline void load_vector(uint32_t* words, const void* source, bool evict_first) {
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source), "l"(l2_policy(evict_first)));
}

// Predicates the instruction: around a branch, the compiler would recompute each store's address.
#define SYNCNORM_IF(operand, instruction) \
  "{ .reg .pred wanted; setp.ne.b32 wanted, " operand ", 0; @wanted " instruction "; }"

template <int Bytes>
__device__ void store_words(const uint32_t* words, void* target, int wanted) {
  if constexpr (Bytes == 16) {
    asm volatile(SYNCNORM_IF("%0", "st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(wanted),
                 "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  } else if constexpr (Bytes == 8) {
    asm volatile(SYNCNORM_IF("%0", "st.global.v2.b32 [%1], {%2, %3}")::"r"(wanted), "l"(target),
                 "r"(words[0]), "r"(words[1]));
  } else if constexpr (Bytes == 4) {
    asm volatile(SYNCNORM_IF("%0", "st.global.b32 [%1], %2")::"r"(wanted), "l"(target),
                 "r"(words[0]));
  } else {
    static_assert(Bytes == 2);
    asm volatile(SYNCNORM_IF("%0", "st.global.u16 [%1], %2")::"r"(wanted), "l"(target),
                 "r"(words[0]));
  }
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy from global to shared memory, which holds no register while it is in flight.
template <int Bytes>
__device__ void start_copy(void* shared_target, const void* source, int wanted) {
  const uint32_t target = shared_address(shared_target);
  if constexpr (Bytes == 16) {
    asm volatile(SYNCNORM_IF("%0", "cp.async.cg.shared.global [%1], [%2], 16")::"r"(wanted),
                 "r"(target), "l"(source)
                 : "memory");
  } else {
    asm volatile(SYNCNORM_IF("%0", "cp.async.ca.shared.global [%1], [%2], %3")::"r"(wanted),
                 "r"(target), "l"(source), "n"(Bytes)
                 : "memory");
  }
}

// The same for 16 bytes that won't be read again soon, so that L2 gives them up first.
//
// ptxas 13.0 turns this into an illegal instruction if it can move a part of the shared address
// into a uniform register. So the address is mixed with a zero that it can't know of.
__device__ inline void start_last_copy(void* shared_target, const void* source, int wanted) {
  uint32_t shared_bytes;  // the launch's, which must be whole vectors
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  const uint32_t target = shared_address(shared_target) ^ (shared_bytes % 16 * 16);
  asm volatile(
      SYNCNORM_IF("%0", "cp.async.cg.shared.global.L2::cache_hint [%1], [%2], 16, %3")::"r"(wanted),
      "r"(target), "l"(source), "l"(l2_policy(true))
      : "memory");
}

// Stores 16 bytes. With `evict_first`, L2 gives them up before other lines.
__device__ inline void store_vector(const uint32_t* words, void* target, bool evict_first) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(target),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),
               "l"(l2_policy(evict_first)));
}

__device__ inline void prefetch_to_l2(const void* source, int wanted) {
  asm volatile(SYNCNORM_IF("%0", "prefetch.global.L2 [%1]")::"r"(wanted), "l"(source));
}

#undef SYNCNORM_IF

// Makes one group of the copies that this thread has started since the last call.
__device__ inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `Pending` groups.
template <int Pending>
__device__ void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace syncnorm::kernels
