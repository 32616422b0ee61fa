// The grid's last block. Running statistics may change only if every channel of the batch is valid,
// which no worker knows. So workers propose the new values, and the finalizer commits all or none.
#pragma once

#include "batch_norm/on_chip/cross_block.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {

// Sent once a channel's packets have all arrived, in forward and in backward.
struct Proposal {
  float2 running;
  bool valid;
};

__device__ inline void propose(const Workspace& workspace, const Transport& transport, int channel,
                               const Proposal& proposal) {
  const uint32_t epoch = transport.short_epoch();
  store_volatile(reinterpret_cast<uint4*>(workspace.memory->proposals + channel),
                 {__float_as_uint(proposal.running.x), epoch, __float_as_uint(proposal.running.y),
                  proposal.valid ? epoch : ~epoch});
}

// Every thread of the block makes each call.
class Finalizer {
 public:
  __device__ Finalizer(const Plan& plan, const Workspace& workspace, Epoch epoch)
      : plan_(plan), workspace_(workspace), transport_(workspace, epoch) {}

  // False after a fallback or a failed exchange. `commit(ready)` follows every poll, so that its
  // instructions have been fetched by the time the whole launch waits for them.
  template <typename Commit>
  __device__ bool await_workers(Commit commit) {
    const FallbackFlag flag(workspace_, transport_);
    bool complete = false;
#pragma unroll 1
    for (int tries = 1; !complete; tries = kTries) {
      complete = poll(tries);
      const auto abandoned = [&] { return complete ? !flag.try_to_complete() : flag.is_raised(); };
      if (workspace_.ranks > 1 && __syncthreads_or(own_thread() == 0 && abandoned())) return false;
      commit(complete);
    }
    return true;
  }

  // Whether every proposal has arrived, after a short wait.
  __device__ bool poll(int most_tries = kTries) {
    bool complete = true;
    valid_ = true;
    for_batches([&](int first) {
      for (int tries = 0; complete; complete = ++tries < most_tries) {
        load(first);
        bool arrived = true;
        for (const uint4& packet : packets_) {
          arrived &= (packet.y == transport_.short_epoch()) &
                     (packet.w == packet.y | packet.w == ~packet.y);
        }
        if (arrived) break;
      }
      for (const uint4& packet : packets_) valid_ &= packet.w == packet.y;
    });
    return __syncthreads_and(complete);
  }

  // Writes the proposals if a poll found them all (`ready`) and all are valid. True if it did.
  __device__ bool commit(const ChannelVector& mean, const ChannelVector& variance, bool ready) {
    const bool writes = __syncthreads_and(ready && valid_);
    for_batches([&](int first) {
      if (channels() > kBatch * plan_.threads) load(first);
      unrolled<kBatch>([&](int i) {
        const int channel = first + i * plan_.threads;
        const bool wanted = writes && channel < channels();
        write_if(wanted, mean, channel, __uint_as_float(packets_[i].x));
        write_if(wanted, variance, channel, __uint_as_float(packets_[i].z));
      });
    });
    __syncthreads();  // a late worker may propose again, from whatever the caller changes next
    return writes;
  }

 private:
  static constexpr int kBatch = 8, kTries = 64;

  template <typename Body>
  __device__ void for_batches(Body body) const {
#pragma unroll 1
    for (int first = own_thread(); first < channels(); first += kBatch * plan_.threads) {
      body(first);
    }
  }

  __device__ void load(int first) {
    const auto* const proposals = reinterpret_cast<const uint4*>(workspace_.memory->proposals);
    unrolled<kBatch>([&](int i) {
      packets_[i] = load_volatile(proposals + min(first + i * plan_.threads, channels() - 1));
    });
  }

  // Has no branch, so the same instructions run whether or not it writes.
  __device__ static void write_if(bool wanted, const ChannelVector& vector, int channel,
                                  float value) {
    static_assert(kDTypeCount == 3);
    const bool wide = vector.dtype == DType::kFloat32, present = wanted && vector.data;
    const float pair[] = {value, 0.f};
    const uint32_t narrow = vector.dtype == DType::kFloat16 ? pack_word<__half>(pair, 0)
                                                            : pack_word<__nv_bfloat16>(pair, 0);
    const uint32_t word = __float_as_uint(value);
    char* const target =
        static_cast<char*>(vector.data) + channel * (vector.stride * (wide ? 4 : 2));
    store_words<4>(&word, target, present && wide);
    store_words<2>(&narrow, target, present && !wide);
  }

  __device__ int channels() const { return plan_.shape.channels; }

  const Plan& plan_;
  const Workspace& workspace_;
  const Transport transport_;
  uint4 packets_[kBatch] = {};  // the batch that was loaded last
  bool valid_;
};

}  // namespace syncnorm::kernels::batch_norm::on_chip
