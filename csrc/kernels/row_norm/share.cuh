// One thread's share of a row, and how it moves between global memory and float32 registers.
#pragma once

#include "common/channel_vector.cuh"
#include "common/memory.cuh"
#include "common/pack.cuh"
#include "row_norm/stages.h"

namespace syncnorm::kernels::row_norm {

// with_any_type for a row array, whose dtype the format may fix.
template <Format F, typename Body>
__device__ void with_row_type(DType dtype, Body body) {
  if constexpr (F == Format::kEightBFloat16) {
    body(__nv_bfloat16{});
  } else if constexpr (F == Format::kEightFloat16) {
    body(__half{});
  } else {
    with_any_type(dtype, body);
  }
}

// The same for a parameter, which has the row arrays' dtype or float32.
template <Format F, typename Body>
__device__ void with_parameter_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  with_row_type<F>(dtype, body);
}

template <Format F>
using FormatConstant = std::integral_constant<Format, F>;

// Calls `body` with the format as a compile-time constant.
template <typename Body>
auto with_format(Format format, Body body) {
  if (format == Format::kEightBFloat16) return body(FormatConstant<Format::kEightBFloat16>{});
  if (format == Format::kEightFloat16) return body(FormatConstant<Format::kEightFloat16>{});
  if (format == Format::kFourOfAny) return body(FormatConstant<Format::kFourOfAny>{});
  return body(FormatConstant<Format::kOneOfAny>{});
}

template <Format F>
constexpr int kLanesOf = lanes_of(F);

// Neighbouring elements, in the words that memory holds them in.
template <int Lanes>
struct Chunk {
  uint32_t words[Lanes];  // only float32 needs them all

  template <typename T>
  __device__ static Chunk round(const float (&values)[Lanes]) {
    Chunk chunk;
    if constexpr (Lanes == 1) {
      const float pair[2] = {values[0], 0.f};
      chunk.words[0] = pack_word<T>(pair, 0);
    } else {
      unrolled<Lanes * sizeof(T) / 4>([&](int i) { chunk.words[i] = pack_word<T>(values, i); });
    }
    return chunk;
  }

  template <typename T>
  __device__ float get(int lane) const {
    return unpack_lane<T>(words, lane);
  }
};

__device__ inline int64_t row_start(const Plan& plan, const Rows& array, int64_t row) {
  int64_t start = row * array.stride;
  if (array.nested) {
    int small_row = row;
    asm volatile("" : "+r"(small_row));  // quotients that the arrays share would be spilled
    const unsigned middle = plan.by_inner.divide(small_row).quotient;
    const unsigned outer = plan.by_middle.divide(middle).quotient;
    start += middle * array.middle_jump + outer * array.outer_jump;
  }
  return start;
}

__device__ inline ChannelVector skip(const ChannelVector& vector, int64_t elements) {
  const int64_t bytes = elements * (vector.dtype == DType::kFloat32 ? 4 : 2);
  return {vector.data ? static_cast<char*>(vector.data) + bytes : nullptr, vector.stride,
          vector.dtype};
}

// A thread's columns within one slice of one row: `Chunks` chunks, a team's width apart. The
// registers of absent chunks hold arbitrary values, which must never reach a sum or memory.
template <Format F, int Chunks>
struct Share {
  static constexpr int kLanes = kLanesOf<F>, kChunks = Chunks;
  using Values = float[Chunks][kLanes];
  using Loaded = Chunk<kLanes>[Chunks];

  const Plan& plan;
  int64_t row;
  int64_t first_column;  // the slice's
  unsigned columns;
  bool is_flat = false;  // always a constant

  __device__ static Share of_slice(const Plan& plan, unsigned slice) {
    const unsigned columns = slice + 1 < plan.filled_slices ? plan.span : plan.last_span;
    const bool is_filled = slice < plan.filled_slices;
    return {plan, 0, is_filled ? int64_t{slice} * plan.span : 0, is_filled ? columns : 0};
  }

  // A thread without a row still joins its block's sums, with no chunk.
  __device__ Share in_row(int64_t row, bool exists = true) const {
    return {plan, row, first_column, exists ? columns : 0};
  }

  // Calls `body(share)`. One test of the plan's `is_flat` serves all the arrays that it addresses.
  template <typename Body>
  __device__ void with_addresses(Body body) const {
    if (kLanes > 1 && plan.is_flat) return body(Share{plan, row, first_column, columns, true});
    body(*this);
  }

  // A chunk's first column within the slice.
  __device__ unsigned offset(int chunk) const { return (chunk * plan.team + threadIdx.x) * kLanes; }
  __device__ bool has(int chunk) const { return offset(chunk) < columns; }
  // An absent chunk reads a parameter's first columns instead, which needs no branch.
  __device__ unsigned safe_offset(int chunk) const { return has(chunk) ? offset(chunk) : 0; }

  template <typename Body>
  __device__ void for_each_chunk(Body body) const {
    unrolled<Chunks>([&](int chunk) {
      if (has(chunk)) body(chunk);
    });
  }

  // Also visits absent chunks, which spares the branches.
  template <typename Body>
  __device__ static void for_each_register(Body body) {
    unrolled<Chunks>([&](int chunk) { unrolled<kLanes>([&](int lane) { body(chunk, lane); }); });
  }

  template <typename T>
  __device__ T* start(const Rows& array) const {
    const auto low = [](int64_t value) -> uint64_t { return static_cast<uint32_t>(value); };
    const int64_t first = is_flat ? low(row) * low(array.stride) + low(first_column)
                                  : row_start(plan, array, row) + first_column;
    return opaque(static_cast<T*>(array.data) + first);
  }

  // Issues the loads, and uses none of them.
  __device__ void load(const Rows& array, Loaded& loaded) const {
    with_row_type<F>(array.dtype, [&](auto element) {
      const auto* const source = start<decltype(element)>(array);
      unrolled<Chunks>([&](int chunk) {
        loaded[chunk] = {};
        if (has(chunk)) {
          load_words<kLanes * sizeof(element)>(loaded[chunk].words, source + offset(chunk));
        }
      });
    });
  }

  // Calls `use(chunk, lane, value)` for every register.
  template <typename Use>
  __device__ static void unpack(const Loaded& loaded, DType dtype, Use use) {
    with_row_type<F>(dtype, [&](auto element) {
      for_each_register([&](int chunk, int lane) {
        use(chunk, lane, loaded[chunk].template get<decltype(element)>(lane));
      });
    });
  }

  // The chunk's columns of a vector that is present, and whose elements are T.
  template <typename T>
  __device__ Chunk<kLanes> read(const ChannelVector& vector, int chunk) const {
    const int64_t stride = kLanes == 1 ? vector.stride : 1;
    const T* const source = opaque(static_cast<const T*>(vector.data) + first_column * stride);
    Chunk<kLanes> loaded;
    load_words<kLanes * sizeof(T)>(loaded.words, source + safe_offset(chunk) * stride);
    return loaded;
  }

  // Calls `use(chunk, lane, value)` for every register, with a vector that is present. Without
  // `AnyDType` it has a parameter's dtype, unless its stride is 0.
  template <bool AnyDType = false, bool MayBeUniform = true, typename Use>
  __device__ void for_each_value(const ChannelVector& vector, Use use) const {
    if (MayBeUniform && kLanes > 1 && vector.stride == 0) {
      const float value = PendingValue(vector, 0).get();
      return for_each_register([&](int chunk, int lane) { use(chunk, lane, value); });
    }
    with_parameter_type<AnyDType ? Format::kFourOfAny : F>(vector.dtype, [&](auto element) {
      using T = decltype(element);
      unrolled<Chunks>([&](int chunk) {
        const auto loaded = read<T>(vector, chunk);
        unrolled<kLanes>([&](int lane) { use(chunk, lane, loaded.template get<T>(lane)); });
      });
    });
  }

  // This row of a scale or a shift, if that is present. A thread without a row takes the first.
  __device__ ChannelVector vector_of(const Rows& array) const {
    return skip({array.data, !array.uniform, array.dtype},
                row_start(plan, array, columns ? row : 0));
  }

  template <typename T>
  __device__ void store_chunk(const float (&values)[kLanes], T* start, int chunk) const {
    const auto rounded = Chunk<kLanes>::template round<T>(values);
    store_words<kLanes * sizeof(T)>(rounded.words, start + offset(chunk), has(chunk));
  }

  __device__ void store(const Values& values, const Rows& array) const {
    with_row_type<F>(array.dtype, [&](auto element) {
      auto* const target = start<decltype(element)>(array);
      unrolled<Chunks>([&](int chunk) { store_chunk(values[chunk], target, chunk); });
    });
  }

  // The same for values that `make(chunk, values)` computes, which takes fewer registers.
  template <typename Make>
  __device__ void store_each(const Rows& array, Make make) const {
    with_row_type<F>(array.dtype, [&](auto element) {
      auto* const target = start<decltype(element)>(array);
      unrolled<Chunks>([&](int chunk) {
        float values[kLanes];
        make(chunk, values);
        store_chunk(values, target, chunk);
      });
    });
  }

  __device__ static void round_to(DType dtype, Values& values) {
    if (dtype == DType::kFloat32) return;
    with_row_type<F>(dtype, [&](auto element) {
      using T = decltype(element);
      unrolled<Chunks>([&](int chunk) {
        const auto rounded = Chunk<kLanes>::template round<T>(values[chunk]);
        unrolled<kLanes>([&](int lane) { values[chunk][lane] = rounded.template get<T>(lane); });
      });
    });
  }
};

}  // namespace syncnorm::kernels::row_norm
