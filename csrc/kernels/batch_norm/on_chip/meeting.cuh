// How a group's blocks come by its totals between the passes, with two promises:
//
// No block needs another to be running. Another stream's kernel may hold the multiprocessors that
// the rest of the grid is waiting for, so a block that has waited a while sums any part whose own
// block has not started. That gives the same bits, so the owner may do it again later.
//
// No grid fills the GPU for long while it waits for a peer, which may itself be waiting for a
// collective that needs room here. The workers leave, and the grid's last block, the *clerk*,
// waits on alone and then does all of their work again.
#pragma once

#include <cmath>

#include "batch_norm/comm/packets.cuh"
#include "batch_norm/on_chip/plan.h"

namespace syncnorm::kernels::batch_norm::on_chip {

// Long, since the clerk takes a hundred times as long as the grid would have.
constexpr uint64_t kLeaveAfterNs = 200'000'000;
// Waited on top, and more than a clerk takes. A rank whose clerk has had to work would otherwise
// come so late to the next layer that the other ranks' workers leave there, and so on for good.
constexpr uint64_t kLeaveAfterNsAnElement = 2;

// Settles whether workers have left: the first of the two sides to speak in a launch decides.
class Verdict {
 public:
  __device__ Verdict(const Workspace& workspace, const Mail& mail)
      : word_(&workspace.memory->verdict), left_(2 * mail.number()), complete_(left_ + 1) {}

  __device__ bool workers_left() const { return means_left(peek(word_)); }
  // False if the clerk has seen every letter arrive, so that there is nothing left to wait for.
  __device__ bool try_to_leave() const { return atomicMax(word_, left_) != complete_; }
  __device__ bool try_to_complete() const { return !means_left(atomicMax(word_, complete_)); }

 private:
  __device__ bool means_left(Mail::Number word) const {
    return word == left_ || word == Mail::kFailed;
  }

  Mail::Number* word_;
  Mail::Number left_, complete_;
};

// For a whole warp. The first of each `lanes` threads gets their total.
__device__ inline double2 add_across(double2 sums, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) sums += shuffle_down(sums, distance);
  return sums;
}

// A thread's place among the desks. The first thread of a desk *owns* its channel.
struct Desk {
  int channel;  // within the group
  int lane, lanes;
  bool in_use, warp_in_use;

  __device__ Desk(const Plan& plan, int channels) {
    const int thread = own_thread();
    lanes = 1 << plan.desk_shift;
    channel = thread >> plan.desk_shift, lane = thread & (lanes - 1);
    in_use = channel < channels;
    warp_in_use = (thread & -kWarpSize) >> plan.desk_shift < channels;
  }

  __device__ bool owns() const { return in_use && lane == 0; }
};

// In shared memory.
struct Board {
  Mail::Number number;
  unsigned orphan;
};

// One block's part in it. Channels are counted within the group, and calls are for every thread.
class Meeting {
 public:
  // What `wait` returns, unless it is a part that this block is to sum.
  static constexpr int kOver = -1, kLeave = -2, kStalled = -3;

  __device__ Meeting(const Plan& plan, const Workspace& workspace, Board& board, int group,
                     int part, bool is_clerk)
      : plan_(plan),
        workspace_(workspace),
        board_(board),
        group_(group),
        part_(part),
        is_clerk_(is_clerk) {}

  __device__ int first_channel() const { return group_ * plan_.group_channels; }
  __device__ int channels() const { return plan_.channels_in(group_); }

  // For one thread, once the launch's number is known.
  __device__ void claim_own_part() const {
    if (plan_.parts > 1) poke(claims() + part_, mail().stamp());
  }

  // The owners bring the `sums` of `part`. `report(channel, sums)` gets this rank's, in at least
  // one block for each channel. Before kOver, each owner has called `settle(sums, roll)` with those
  // of all ranks, or with NaN after a failure, and a barrier has followed. Unless it `Persists`, it
  // returns kStalled once its patience has run out.
  template <bool Persists, typename Report, typename Settle>
  __device__ int wait(const Desk& desk, int part, double2 sums, int tag, Report report,
                      Settle settle) {
    const Roll alone{plan_.count, {}};
    if (!Persists && plan_.parts == 1 && workspace_.ranks == 1) {  // there is no one to meet
      if (desk.owns()) settle(sums, alone);
      __syncthreads();
      if (desk.owns()) report(desk.channel, sums);
      return kOver;
    }
    if (plan_.parts > 1 && desk.owns()) mail().post(partials(desk.channel) + part, sums);
    bool reported = is_clerk_, failed = false;  // the same throughout a warp
    for (uint64_t start = 0;;) {
      reported = reported || gather_and_report(desk, sums, tag, report);
      double2 total = failed ? double2{NAN, NAN} : sums;
      Roll roll = alone;
      const bool complete =
          reported && (failed || !uses_mailbox() || receive(desk, tag, total, roll));
      if (complete && desk.owns()) settle(total, roll);
      if (__builtin_expect(__syncthreads_and(complete), true)) return kOver;
      if (!Persists) return kStalled;

      if (start == 0) start = nanoseconds();
      const uint64_t waited = nanoseconds() - start;
      if (is_clerk_) {
        const int first = first_channel();
        failed =
            __syncthreads_or(own_thread() == 0 && mail().gives_up(waited, tag, plan_.shape.channels,
                                                                  first, first + channels()));
      } else if (const int orphan = adopt_orphan(); orphan >= 0) {
        return orphan;
      } else if (workspace_.ranks > 1 && __syncthreads_and(reported)) {
        if (__syncthreads_or(own_thread() == 0 && leaves(waited))) return kLeave;
      }
    }
  }

 private:
  __device__ Mail mail() const { return {workspace_, board_.number}; }
  __device__ uint32_t* claims() const { return workspace_.memory->claims + group_ * plan_.parts; }
  __device__ Packet* partials(int channel) const {
    return workspace_.memory->partials + (first_channel() + channel) * plan_.parts;
  }
  __device__ bool uses_mailbox() const { return workspace_.ranks > 1 || !plan_.all_gather; }

  // Without all_gather, a whole warp adds up a channel, and `sums` are left to the mailbox.
  template <typename Report>
  __device__ bool gather_and_report(const Desk& desk, double2& sums, int tag, Report report) const {
    // An absent block's channels need reporting too, so a block that has helped reports them all.
    const int from_last = helped_ ? 0 : plan_.parts - 1 - part_;
    if (workspace_.ranks > 1 && group_ == 0 && from_last == 0 &&
        own_thread() == plan_.threads - 1) {
      mail().send_header(plan_.count, tag, plan_.shape.channels);
    }
    int channel = desk.channel, lane = desk.lane, shift = plan_.desk_shift, end = channels();
    if (!plan_.all_gather) {
      const int first = from_last * plan_.share;
      channel = first + own_thread() / kWarpSize, lane = own_thread() % kWarpSize;
      shift = __ffs(kWarpSize) - 1;
      if (!helped_) end = min(first + plan_.share, end);
    }
#pragma unroll 1
    for (; __any_sync(~0u, channel < end); channel += plan_.threads >> shift) {
      if (plan_.parts > 1) {
        const int lanes = 1 << shift;
        const int count = channel < end ? (plan_.parts - lane + lanes - 1) >> shift : 0;
        const bool arrived =
            mail().sum(partials(channel) + lane, lanes, count, plan_.patience, sums);
        if (__any_sync(~0u, !arrived)) return false;
        sums = add_across(sums, lanes);
      }
      if (lane == 0 && channel < end && (from_last == 0 || !plan_.all_gather)) {
        if (uses_mailbox()) mail().send_channel(first_channel() + channel, sums);
        report(channel, sums);
      }
    }
    return true;
  }

  __device__ bool receive(const Desk& desk, int tag, double2& total, Roll& roll) const {
    if (!desk.warp_in_use) return true;
    const Mail mail = this->mail();
    if (workspace_.ranks > 1 &&
        !mail.receive_headers(tag, plan_.shape.channels, plan_.patience, roll)) {
      return false;
    }
    return !desk.owns() ||
           mail.receive_channel(first_channel() + desk.channel, plan_.patience, total);
  }

  // Claims a part that no block has started on, if it can.
  __device__ int adopt_orphan() {
    constexpr unsigned kNone = ~0u, kPartBits = kWorkspacePartials - 1;
    if (plan_.parts == 1) return -1;
    const uint32_t stamp = mail().stamp();
    if (own_thread() == 0) board_.orphan = kNone;
    __syncthreads();
#pragma unroll 1
    for (unsigned part = own_thread(); part < plan_.parts; part += plan_.threads) {
      // Each block has its own order of preference, so that they spread over the orphans.
      const unsigned rank = (part + 1) * (2 * part_ + 1) * 0x9e3779b1u >> 1;
      if (peek(claims() + part) != stamp) atomicMin(&board_.orphan, (rank & ~kPartBits) | part);
    }
    __syncthreads();
    const unsigned found = board_.orphan, part = found & kPartBits;
    const bool won =
        own_thread() == 0 && found != kNone && atomicExch(claims() + part, stamp) != stamp;
    if (!__syncthreads_or(won)) return -1;
    helped_ = true;
    return part;
  }

  __device__ bool leaves(uint64_t waited) const {
    const Verdict verdict(workspace_, mail());
    if (verdict.workers_left()) return true;
    const uint64_t stay = kLeaveAfterNs + kLeaveAfterNsAnElement * plan_.shape.elements();
    return (waited > stay || waited > workspace_.timeout_ns) && verdict.try_to_leave();
  }

  const Plan& plan_;
  const Workspace& workspace_;
  Board& board_;
  int group_, part_;
  bool is_clerk_, helped_ = false;
};

}  // namespace syncnorm::kernels::batch_norm::on_chip
