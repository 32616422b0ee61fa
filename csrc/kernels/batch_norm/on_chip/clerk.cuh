// The grid's last block. Running statistics may change only if every channel of the batch is sound,
// which no worker knows. So workers propose the new values, and the clerk commits all or none.
#pragma once

#include "batch_norm/on_chip/meeting.cuh"

namespace syncnorm::kernels::batch_norm::on_chip {

// Sent once a channel's letters have all arrived, in either direction.
struct Proposal {
  float2 running;
  bool sound;
};

__device__ inline void propose(const Workspace& workspace, const Mail& mail, int channel,
                               const Proposal& proposal) {
  const uint32_t stamp = proposal.sound ? mail.stamp() : ~mail.stamp();
  poke(reinterpret_cast<uint4*>(workspace.memory->proposals + channel),
       {__float_as_uint(proposal.running.x), mail.stamp(), __float_as_uint(proposal.running.y),
        stamp});
}

// Calls are for every thread.
class Clerk {
 public:
  __device__ Clerk(const Plan& plan, const Workspace& workspace, Mail::Number number)
      : plan_(plan), workspace_(workspace), mail_(workspace, number) {}

  // False if workers have left, or the exchange has failed. `commit(ready)` follows every look, so
  // that its instructions have been fetched by the time the whole launch waits for them.
  template <typename Commit>
  __device__ bool await_workers(Commit commit) {
    const Verdict verdict(workspace_, mail_);
    bool complete = false;
#pragma unroll 1
    for (int tries = 1; !complete; tries = kTries) {
      complete = look(tries);
      const auto is_off = [&] {
        return complete ? !verdict.try_to_complete() : verdict.workers_left();
      };
      if (workspace_.ranks > 1 && __syncthreads_or(own_thread() == 0 && is_off())) return false;
      commit(complete);
    }
    return true;
  }

  // Whether every proposal is there, waiting a little.
  __device__ bool look(int most_tries = kTries) {
    bool complete = true;
    sound_ = true;
    for_batches([&](int first) {
      for (int tries = 0; complete; complete = ++tries < most_tries) {
        load(first);
        bool arrived = true;
        for (const uint4& note : notes_) {
          arrived &= (note.y == mail_.stamp()) & (note.w == note.y | note.w == ~note.y);
        }
        if (arrived) break;
      }
      for (const uint4& note : notes_) sound_ &= note.w == note.y;
    });
    return __syncthreads_and(complete);
  }

  // `ready` after a look that found them all. Returns whether it wrote them.
  __device__ bool commit(const ChannelVector& mean, const ChannelVector& variance, bool ready) {
    const bool writes = __syncthreads_and(ready && sound_);
    for_batches([&](int first) {
      if (channels() > kBatch * plan_.threads) load(first);
      unrolled<kBatch>([&](int i) {
        const int channel = first + i * plan_.threads;
        const bool wanted = writes && channel < channels();
        write_if(wanted, mean, channel, __uint_as_float(notes_[i].x));
        write_if(wanted, variance, channel, __uint_as_float(notes_[i].z));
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
      notes_[i] = peek(proposals + min(first + i * plan_.threads, channels() - 1));
    });
  }

  // Has no branch, so the same instructions run whether or not it writes.
  __device__ static void write_if(bool wanted, const ChannelVector& vector, int channel,
                                  float value) {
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
  const Mail mail_;
  uint4 notes_[kBatch] = {};  // the batch that was loaded last
  bool sound_;
};

}  // namespace syncnorm::kernels::batch_norm::on_chip
