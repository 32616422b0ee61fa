// The grid's last block. Running statistics may change only if every channel of the batch is sound,
// which no worker knows. So workers propose the new values, and the clerk commits all or none.
#pragma once

#include "batchnorm/onchip/meeting.cuh"
#include "common/channel_vector.cuh"

namespace syncnorm::kernels::batchnorm::onchip {

// Sent once a channel's letters have all arrived, in either direction.
struct Proposal {
  float2 running;
  bool sound;
};

__device__ inline void propose(const Station& station, const Mail& mail, int channel,
                               const Proposal& proposal) {
  const uint32_t stamp = proposal.sound ? mail.stamp() : ~mail.stamp();
  poke(reinterpret_cast<uint4*>(station.memory->proposals + channel),
       {__float_as_uint(proposal.running.x), mail.stamp(), __float_as_uint(proposal.running.y),
        stamp});
}

// Calls are for every thread.
class Clerk {
 public:
  __device__ Clerk(const Plan& plan, const Station& station, Mail::Number number)
      : plan_(plan), station_(station), mail_(station, number) {}

  // False if workers have left, or the exchange has failed.
  __device__ bool await_workers() {
    const Verdict verdict(station_, mail_);
    const bool has_peers = station_.ranks > 1;
    while (!look()) {
      if (has_peers && __syncthreads_or(own_thread() == 0 && verdict.workers_left())) return false;
    }
    return !has_peers || __syncthreads_or(own_thread() == 0 && verdict.try_to_complete());
  }

  // Whether every proposal is there, waiting a little.
  __device__ bool look() {
    bool complete = true;
    sound_ = true;
    for_batches([&](int first) {
      for (int tries = 0; complete; complete = ++tries < kTries) {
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

  // After a look that found them all. Returns whether it wrote them.
  __device__ bool commit(const ChannelVector& mean, const ChannelVector& variance) {
    if (!__syncthreads_and(sound_)) return false;
    for_batches([&](int first) {
      if (channels() > kBatch * plan_.threads) load(first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int channel = first + i * plan_.threads;
        if (channel >= channels()) break;
        write_if_present(mean, channel, __uint_as_float(notes_[i].x));
        write_if_present(variance, channel, __uint_as_float(notes_[i].z));
      }
    });
    __syncthreads();  // a late worker may propose again, from whatever the caller changes next
    return true;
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
    const auto* const proposals = reinterpret_cast<const uint4*>(station_.memory->proposals);
    unrolled<kBatch>([&](int i) {
      notes_[i] = peek(proposals + min(first + i * plan_.threads, channels() - 1));
    });
  }

  __device__ int channels() const { return plan_.shape.channels; }

  const Plan& plan_;
  const Station& station_;
  const Mail mail_;
  uint4 notes_[kBatch] = {};  // the batch that was loaded last
  bool sound_;
};

}  // namespace syncnorm::kernels::batchnorm::onchip
