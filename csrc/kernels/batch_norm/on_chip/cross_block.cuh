// The cross-block reduction, which adds up a group's parts. Two rules keep it from deadlock.
//
// No block needs another to be running. Another stream's kernel may hold the multiprocessors that
// the rest of the grid is waiting for, so a block that has waited a while *steals* any part whose
// own block has not started, and sums it. The bits are the same, so that block may redo it later.
//
// No grid fills the GPU for long while it waits for a peer, which may itself be waiting for a
// collective that needs room here. In that *fallback* the workers exit, and the grid's last block,
// the *finalizer*, waits alone and then does all of their work again.
#pragma once

#include <cmath>

#include "batch_norm/comm/packets.cuh"
#include "batch_norm/on_chip/plan.h"

namespace syncnorm::kernels::batch_norm::on_chip {

// Long, since the finalizer takes a hundred times as long as the grid would have.
constexpr uint64_t kFallbackAfterNs = 200'000'000;
// Added to that, and more than a finalizer takes. A rank that has fallen back would otherwise come
// so late to the next layer that the other ranks fall back there, and so on for good.
constexpr uint64_t kFallbackNsPerElement = 2;

// Decides whether a launch falls back: a worker raises it, unless the finalizer completes it first.
class FallbackFlag {
 public:
  __device__ FallbackFlag(const Workspace& workspace, const Transport& transport)
      : word_(&workspace.memory->fallback_flag),
        raised_(2 * transport.epoch()),
        complete_(raised_ + 1) {}

  __device__ bool is_raised() const { return means_raised(load_volatile(word_)); }
  // False if the finalizer has seen every packet arrive, so that there is nothing to wait for.
  __device__ bool try_to_raise() const { return atomicMax(word_, raised_) != complete_; }
  __device__ bool try_to_complete() const { return !means_raised(atomicMax(word_, complete_)); }

 private:
  __device__ bool means_raised(Epoch word) const {
    return word == raised_ || word == Transport::kFailed;
  }

  Epoch* word_;
  Epoch raised_, complete_;
};

// For a whole warp. The first of each `lanes` threads gets their total.
__device__ inline double2 add_across(double2 sums, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) sums += shuffle_down(sums, distance);
  return sums;
}

// A thread's place among the lane groups. The first thread of each *owns* its channel.
struct LaneGroup {
  int channel;      // within the group of channels
  int index, size;  // this thread is number `index` of `size`
  bool in_use, warp_in_use;

  __device__ LaneGroup(int lane_bits, int channels) {
    const int thread = own_thread();
    size = 1 << lane_bits;
    channel = thread >> lane_bits, index = thread & (size - 1);
    in_use = channel < channels;
    warp_in_use = (thread & -kWarpSize) >> lane_bits < channels;
  }

  __device__ bool owns() const { return in_use && index == 0; }

  // For a whole warp. The first thread of each lane group gets the total of its `count` items.
  template <typename Item>
  __device__ double2 add_up(const Item* items, int count) const {
    if (size == 1 && count == 1) return {items->x, items->y};
    double2 total{};
#pragma unroll 1
    for (int first = index; first < count; first += kPacketBatch * size) {
      Item batch[kPacketBatch] = {};
      unrolled<kPacketBatch>([&](int i) {
        if (first + i * size < count) batch[i] = items[first + i * size];
      });
      for (const Item& item : batch) total += double2{item.x, item.y};
    }
    return add_across(total, size);
  }
};

// In shared memory.
struct BlockState {
  Epoch epoch;
  unsigned stolen;  // the part that this block tries to steal
};

// What `reduce` returns, unless it is the index of a stolen part, which this block is to sum.
constexpr int kDone = -1, kFallBack = -2, kStalled = -3;

// One block's side of the reduction. Channels count within the group, and every thread makes calls.
template <bool MayHavePeers>
class CrossBlockSum {
 public:
  __device__ CrossBlockSum(const CrossBlockPlan& plan, const Workspace& workspace,
                           BlockState& state, int group, int part, bool is_finalizer)
      : plan_(plan),
        workspace_(workspace),
        state_(state),
        group_(group),
        part_(part),
        is_finalizer_(is_finalizer) {}

  __device__ int first_channel() const { return group_ * plan_.group_channels; }
  __device__ int channels() const { return plan_.channels_in(group_); }

  // For one thread, once the epoch is known.
  __device__ void claim_own_part() const {
    if (plan_.parts > 1) store_volatile(claims() + part_, transport().short_epoch());
  }

  // Each owner passes its channel's `sums` over `part`. `publish(channel, sums)` gets this rank's,
  // in at least one block for each channel. Before kDone, each owner has called `accept(sums,
  // headers)` with those of all ranks, or with NaN after a failure, and a barrier has followed. The
  // fast path returns kStalled once a packet is still missing after plan.max_polls polls.
  template <bool SlowPath, typename Publish, typename Accept>
  __device__ int reduce(const LaneGroup& lanes, int part, double2 sums, int tag, Publish publish,
                        Accept accept) {
    const HeaderSums alone{plan_.count, {}};
    if (!SlowPath && plan_.parts == 1 && !has_peers()) {  // no other block has sums
      if (lanes.owns()) accept(sums, alone);
      __syncthreads();
      if (lanes.owns()) publish(lanes.channel, sums);
      return kDone;
    }
    if (plan_.parts > 1 && lanes.owns()) transport().write(partials(lanes.channel) + part, sums);
    bool published = is_finalizer_, failed = false;  // the same throughout a warp
    for (Stopwatch stopwatch;;) {
      published = published || gather_and_publish(lanes, sums, tag, publish);
      double2 total = failed ? double2{NAN, NAN} : sums;
      HeaderSums headers = alone;
      const bool complete =
          published && (failed || !uses_receive_buffer() || receive(lanes, tag, total, headers));
      if (complete && lanes.owns()) accept(total, headers);
      if (__builtin_expect(__syncthreads_and(complete), true)) return kDone;
      if (!SlowPath) return kStalled;

      const uint64_t waited = stopwatch.elapsed_ns();
      if (is_finalizer_) {
        const int first = first_channel();
        failed = __syncthreads_or(
            own_thread() == 0 &&
            transport().gives_up(waited, tag, plan_.shape.channels, first, first + channels()));
      } else if (const int stolen_part = steal_part(); stolen_part >= 0) {
        return stolen_part;
      } else if (has_peers() && __syncthreads_and(published)) {
        if (__syncthreads_or(own_thread() == 0 && falls_back(waited))) return kFallBack;
      }
    }
  }

 private:
  __device__ bool has_peers() const { return MayHavePeers && workspace_.ranks > 1; }
  __device__ Transport transport() const { return {workspace_, state_.epoch}; }
  __device__ uint32_t* claims() const { return workspace_.memory->claims + group_ * plan_.parts; }
  __device__ Packet* partials(int channel) const {
    return workspace_.memory->partials + (first_channel() + channel) * plan_.parts;
  }
  __device__ bool uses_receive_buffer() const { return has_peers() || !plan_.all_gather; }

  // Without all_gather, a whole warp adds up a channel, and `sums` go through the receive buffer.
  template <typename Publish>
  __device__ bool gather_and_publish(const LaneGroup& lanes, double2& sums, int tag,
                                     Publish publish) const {
    // A block that has stolen a part publishes every channel, since the absent block can't.
    const int from_last = has_stolen_ ? 0 : plan_.parts - 1 - part_;
    if (has_peers() && group_ == 0 && from_last == 0 && own_thread() == plan_.threads - 1) {
      transport().send_header(plan_.count, tag, plan_.shape.channels);
    }
    int channel = lanes.channel, lane = lanes.index, shift = plan_.lane_bits, end = channels();
    if (!plan_.all_gather) {
      const int first = from_last * plan_.share;
      channel = first + own_thread() / kWarpSize, lane = own_thread() % kWarpSize;
      shift = __ffs(kWarpSize) - 1;
      if (!has_stolen_) end = min(first + plan_.share, end);
    }
#pragma unroll 1
    for (; __any_sync(~0u, channel < end); channel += plan_.threads >> shift) {
      if (plan_.parts > 1) {
        const int size = 1 << shift;
        const int count = channel < end ? (plan_.parts - lane + size - 1) >> shift : 0;
        const bool arrived =
            transport().sum(partials(channel) + lane, size, count, plan_.max_polls, sums);
        if (__any_sync(~0u, !arrived)) return false;
        sums = add_across(sums, size);
      }
      if (lane == 0 && channel < end && (from_last == 0 || !plan_.all_gather)) {
        if (uses_receive_buffer()) transport().send_channel(first_channel() + channel, sums);
        publish(channel, sums);
      }
    }
    return true;
  }

  __device__ bool receive(const LaneGroup& lanes, int tag, double2& total,
                          HeaderSums& headers) const {
    if (!lanes.warp_in_use) return true;
    const Transport transport = this->transport();
    if (has_peers() &&
        !transport.receive_headers(tag, plan_.shape.channels, plan_.max_polls, headers)) {
      return false;
    }
    return !lanes.owns() ||
           transport.receive_channel(first_channel() + lanes.channel, plan_.max_polls, total);
  }

  // Claims a part that no block has started on, if it can.
  __device__ int steal_part() {
    constexpr unsigned kNone = ~0u, kPartBits = kWorkspacePartials - 1;
    if (plan_.parts == 1) return -1;
    const uint32_t epoch = transport().short_epoch();
    if (own_thread() == 0) state_.stolen = kNone;
    __syncthreads();
#pragma unroll 1
    for (unsigned part = own_thread(); part < plan_.parts; part += plan_.threads) {
      // Each block has its own order of preference, so that they steal different parts.
      const unsigned rank = (part + 1) * (2 * part_ + 1) * 0x9e3779b1u >> 1;
      if (load_volatile(claims() + part) != epoch)
        atomicMin(&state_.stolen, (rank & ~kPartBits) | part);
    }
    __syncthreads();
    const unsigned found = state_.stolen, part = found & kPartBits;
    const bool won =
        own_thread() == 0 && found != kNone && atomicExch(claims() + part, epoch) != epoch;
    if (!__syncthreads_or(won)) return -1;
    has_stolen_ = true;
    return part;
  }

  __device__ bool falls_back(uint64_t waited) const {
    const FallbackFlag flag(workspace_, transport());
    if (flag.is_raised()) return true;
    const uint64_t limit = kFallbackAfterNs + kFallbackNsPerElement * plan_.shape.elements();
    return (waited > limit || waited > workspace_.timeout_ns) && flag.try_to_raise();
  }

  const CrossBlockPlan& plan_;
  const Workspace& workspace_;
  BlockState& state_;
  int group_, part_;
  bool is_finalizer_, has_stolen_ = false;
};

}  // namespace syncnorm::kernels::batch_norm::on_chip
