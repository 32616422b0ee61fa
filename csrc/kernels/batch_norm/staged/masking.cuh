// Whether a pass has a mask. The pass derives from Masked or Unmasked. The kernels read the mask,
// and give a masked pass's `apply` or `terms` one more argument: the lanes that count.
#pragma once

#include "batch_norm/stages.h"
#include "common/pack.cuh"

namespace syncnorm::kernels::batch_norm {

struct Unmasked {};

struct Masked {
  Masked(const Mask& given, const Shape& shape, Activation activation = {})
      : mask{reinterpret_cast<const uint8_t*>(given.values), shape.plane,
             Divisor(shape.row_elements()), Divisor(shape.plane)},
        is_extended(activation.fusion() == Fusion::kExtended) {
    if (shape.elements() > INT32_MAX) return;
    mask.small_by_row = SmallDivisor(shape.row_elements());
    mask.small_by_plane = SmallDivisor(shape.plane);
    mask.lead = -reinterpret_cast<uintptr_t>(given.values) % 4;
    mask.words = (shape.values_per_channel() - mask.lead) / 4;
    mask.run = shape.plane == 1 ? shape.channels : 1;
  }

  struct Reader {
    const uint8_t* bytes;
    int64_t plane;
    Divisor by_row, by_plane;
    // The rest is for vectors alone.
    SmallDivisor small_by_row, small_by_plane;
    int lead;   // bytes before the first aligned word
    int words;  // whole ones, after those
    int run;    // neighbouring elements that have the same byte

    __device__ int row_start(int element) const {
      return small_by_row.divide(element).quotient * static_cast<int>(plane);
    }
    __device__ int position(int element) const { return small_by_plane.divide(element).remainder; }
    __device__ unsigned index(int element) const { return row_start(element) + position(element); }

    // The slow way, byte by byte.
    template <int Lanes>
    __device__ LaneMask gather(int element) const {
      LaneMask counted = 0;
#pragma unroll 4
      for (int i = 0; i < Lanes; ++i) counted |= (bytes[index(element + i)] != 0) << i;
      return counted;
    }
  } mask;
  bool is_extended;
};

template <typename Pass>
constexpr bool kMasked = std::is_base_of_v<Masked, Pass>;

// Calls `body` with the pass's set of activations as a constant. A masked pass serves both sets,
// since each kernel adds to the time of every user's build.
template <Fusion F, typename Pass, typename Body>
__device__ void with_fusion_of(const Pass& pass, Body body) {
  if constexpr (kMasked<Pass>) {
    if (pass.is_extended) return body(std::integral_constant<Fusion, Fusion::kExtended>{});
  }
  body(std::integral_constant<Fusion, F>{});
}

// The lanes whose byte isn't zero, of up to eight.
template <int Lanes>
__device__ LaneMask true_lanes(uint32_t low, uint32_t high) {
  if ((low & high) == 0x01010101u) return kAllLanes<Lanes>;
  const auto top_bits = [](uint32_t word) {
    return (((word & 0x7f7f7f7fu) + 0x7f7f7f7fu) | word) & 0x80808080u;
  };
  // The product moves the flags of byte i to bits 24 + i and 28 + i.
  return (top_bits(low) >> 7 | top_bits(high) >> 3) * 0x01020408u >> 24 & kAllLanes<Lanes>;
}

// Each of these is a vector's part of the mask. `load` goes with the vector's own loads and uses
// nothing that it reads. It has no branch either, or the thread would wait for them there.

struct NoMask {
  template <typename Pass>
  __device__ void load(const Pass&, int64_t) {}
};

struct ElementMask {
  uint32_t byte;

  __device__ void load(const Masked& pass, int64_t offset) {
    const Masked::Reader& mask = pass.mask;
    const int64_t row = mask.by_row.divide(offset).quotient;
    byte = mask.bytes[row * mask.plane + mask.by_plane.divide(offset).remainder];
  }
  __device__ LaneMask counted(const Masked&, int64_t) const { return byte != 0; }
};

// Where rows of channels are whole vectors, one byte serves all lanes.
template <int Lanes>
struct ColumnMask {
  uint32_t byte;

  __device__ void load(const Masked& pass, int offset) {
    byte = pass.mask.bytes[static_cast<unsigned>(pass.mask.row_start(offset))];
  }
  __device__ LaneMask counted(const Masked& pass, int offset) const {
    if (pass.mask.run & (Lanes - 1)) return pass.mask.gather<Lanes>(offset);
    return byte ? kAllLanes<Lanes> : 0;
  }
};

// Where planes are whole vectors, the lanes' bytes are one aligned load.
template <int Lanes>
struct WholePlaneMask {
  uint32_t words[Lanes / 4];

  __device__ void load(const Masked& pass, int offset) {
    load_words<Lanes>(words, pass.mask.bytes + pass.mask.index(offset));
  }
  __device__ LaneMask counted(const Masked&, int) const {
    return true_lanes<Lanes>(words[0], words[Lanes / 4 - 1]);
  }
};

// In ragged planes they are cut from the aligned words around them, unless the vector straddles two
// planes or those words would reach outside the mask.
template <int Lanes>
struct RaggedPlaneMask {
  static constexpr int kWords = Lanes / 4 + 1;
  uint32_t words[kWords];
  unsigned skew;  // bytes before the first lane's; over 3 if the words are of no use

  __device__ void load(const Masked& pass, int offset) {
    const Masked::Reader& mask = pass.mask;
    const unsigned index = mask.index(offset) - mask.lead;
    const unsigned first = 4 * min(index / 4, static_cast<unsigned>(mask.words - kWords));
    skew = mask.position(offset) <= static_cast<int>(mask.plane) - Lanes ? index - first : 4;
    const uint8_t* const source = mask.bytes + mask.lead + first;
    unrolled<kWords>([&](int i) { load_words<4>(words + i, source + 4 * i); });
  }
  __device__ LaneMask counted(const Masked& pass, int offset) const {
    if (skew > 3) return pass.mask.gather<Lanes>(offset);
    return true_lanes<Lanes>(__funnelshift_r(words[0], words[1], 8 * skew),
                             __funnelshift_r(words[kWords - 2], words[kWords - 1], 8 * skew));
  }
};

template <typename Pass, int Lanes, typename ForVectors = ColumnMask<Lanes>>
using PendingMask = std::conditional_t<!kMasked<Pass>, NoMask,
                                       std::conditional_t<Lanes == 1, ElementMask, ForVectors>>;

template <typename Pass, int Lanes, bool Ragged>
using PendingPlaneMask =
    PendingMask<Pass, Lanes,
                std::conditional_t<Ragged, RaggedPlaneMask<Lanes>, WholePlaneMask<Lanes>>>;

// With zeros in the other lanes.
template <typename T, int Lanes>
__device__ Pack<T, Lanes> only_lanes(Pack<T, Lanes> pack, LaneMask kept) {
  if (kept == kAllLanes<Lanes>) return pack;
  if constexpr (Lanes == 1) {
    return {T(0.f)};
  } else {
    unrolled<Lanes>([&](int lane) {
      const uint32_t others = Lanes == 4 ? 0u : lane % 2 ? 0x0000ffffu : 0xffff0000u;
      if (!(kept >> lane & 1)) pack.words[lane * 4 / Lanes] &= others;
    });
    return pack;
  }
}

}  // namespace syncnorm::kernels::batch_norm
