// The types and vector operations that all kernels use. The kernels are built once for each instruction set: for bf16
// values if the set supports them, and otherwise for fp32.
#pragma once
#include <immintrin.h>
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 36")

using Index = int64_t;
using bf16 = uint16_t;
enum class fp16 : uint16_t {};
using Word = uint32_t;  // The 32 bits that one lane multiplies at once: a float, two bf16 values, or four bytes.

#ifdef __AVX512F__
#include "avx512.h"
#else
#include "avx2.h"
#endif

constexpr Index MIN_FOR_THREADS = 1 << 15;
constexpr float LOG2_E = 1.44269504089f;

INLINE Index round_up(Index count, Index multiple) { return (count + multiple - 1) / multiple * multiple; }
INLINE Words load_words(const void* from, Mask mask = WHOLE) { return (Words)load((const float*)from, mask); }
INLINE Words broadcast(const Word* from) { return (Words)all(*(const float*)from); }
INLINE void store_words(void* to, Words words, Mask mask = WHOLE) { store((float*)to, (Floats)words, mask); }

#ifdef __AVX512BF16__
using Value = bf16;

INLINE void store(bf16* to, Floats values, Mask mask = WHOLE) {
  _mm256_mask_storeu_epi16(to, mask, (__m256i)_mm512_cvtneps_pbh(values));
}

// Rounds two vectors to bf16 and interleaves them, with the first in the low half of each word.
INLINE Words packed(const Floats (&parts)[2]) {
  const Words order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6, 21,
                                       5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return _mm512_permutexvar_epi16(order, (Words)_mm512_cvtne2ps_pbh(parts[1], parts[0]));
}
INLINE Floats part_of(Words words, int part) {
  return (Floats)(part ? words & _mm512_set1_epi32(0xffff0000) : _mm512_slli_epi32(words, 16));
}
INLINE Floats dot(Floats sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

// Returns 2^x to within 1e-4, which is a fortieth of bf16's rounding error.
INLINE Floats power_of_two(Floats x) {
  return scaled_by_whole_part(x, [](Floats r) { return ((0.0780245f * r + 0.2260672f) * r + 0.6958335f) * r + 0.9999252f; });
}
INLINE Floats reciprocal(Floats x) { return _mm512_rcp14_ps(x); }
#else
using Value = float;

INLINE Words packed(const Floats (&parts)[1]) { return (Words)parts[0]; }
INLINE Floats part_of(Words words, int) { return (Floats)words; }
INLINE Floats dot(Floats sums, Words a, Words b) { return multiply_add((Floats)a, (Floats)b, sums); }

// Returns 2^x to within 1e-7.
INLINE Floats power_of_two(Floats x) {
  return scaled_by_whole_part(x, [](Floats r) {
    return ((((0.00186713057f * r + 0.00901702925f) * r + 0.0557999139f) * r + 0.24016445f) * r + 0.693151312f) * r + 1.0f;
  });
}
INLINE Floats reciprocal(Floats x) { return 1.0f / x; }
#endif

constexpr int PER_WORD = sizeof(Word) / sizeof(Value);
#define EACH_PART UNROLLED for (int part = 0; part < PER_WORD; part++)

template <class Part>
INLINE Words packed_from(Part part_at) {
  Floats parts[PER_WORD];
  EACH_PART parts[part] = part_at(part);
  return packed(parts);
}

INLINE Floats sigmoid(Floats x) { return reciprocal(1.0f + power_of_two(x * -LOG2_E)); }

// A layer's weight with its strides. An fp32 kernel can also read weights that are stored in bf16 or fp16.
struct Weights {
  const void* data;
  enum : Index { AS_VALUES, AS_BF16, AS_FP16 } stored;
  Index output_step, tap_step, channel_step;  // Either output_step or channel_step is 1.

  // Calls `work` with a pointer to the weights that has their stored type.
  template <class Work>
  INLINE void with_type(Work work) const {
    if constexpr (PER_WORD == 1) {
      if (stored == AS_BF16) return work((const bf16*)data);
      if (stored == AS_FP16) return work((const fp16*)data);
    }
    work((const Value*)data);
  }
};

// Asks for huge pages for a new result, which makes the first write several times faster. The system may refuse.
INLINE void prefer_huge_pages(Value* start, Index count) {
  constexpr Index HUGE_PAGE = 2 << 20;
  const Index from = round_up((Index)start, HUGE_PAGE), to = (Index)(start + count) / HUGE_PAGE * HUGE_PAGE;
  if (to > from) madvise((void*)from, to - from, MADV_HUGEPAGE);
}

// Hands out aligned pieces of the scratch memory. With a null `start`, it only counts how much is needed.
struct Arena {
  char* start;
  Index used = 0;
  template <class T>
  T* take(Index count) {
    T* piece = start ? (T*)(start + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
    return piece;
  }
};
