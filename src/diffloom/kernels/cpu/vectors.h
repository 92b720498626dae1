// Sixteen lanes at a time, with AVX-512 and its bf16 and VNNI extensions.
#pragma once
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

using Index = int64_t;
using bf16 = uint16_t;
using Word = uint32_t;  // Two bf16 values, or four bytes: what one lane multiplies at once.
using Floats = __m512;
using Words = __m512i;
using Mask = __mmask16;

constexpr Index FEWEST_FOR_THREADS = 1 << 15;
constexpr float LOG2_E = 1.44269504089f;

INLINE Index round_up(Index count, Index multiple) { return (count + multiple - 1) / multiple * multiple; }
INLINE Mask first(Index count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1 << count) - 1; }
INLINE Floats all(float value) { return _mm512_set1_ps(value); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE float sum(Floats values) { return _mm512_reduce_add_ps(values); }

INLINE Floats load(const float* from, Mask mask = 0xffff) { return _mm512_maskz_loadu_ps(mask, from); }
INLINE Floats load(const bf16* from, Mask mask = 0xffff) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from)), 16);
}
INLINE void store(float* to, Floats values, Mask mask = 0xffff) { _mm512_mask_storeu_ps(to, mask, values); }
INLINE void store(bf16* to, Floats values, Mask mask = 0xffff) {
  _mm256_mask_storeu_epi16(to, mask, (__m256i)_mm512_cvtneps_pbh(values));
}

// Rounded to bf16, with `even` in the low half of each word.
INLINE Words paired(Floats even, Floats odd) {
  const Words order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6, 21,
                                       5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return _mm512_permutexvar_epi16(order, (Words)_mm512_cvtne2ps_pbh(odd, even));
}

INLINE Floats dot(Floats sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

// 2^x within 1e-4, a fortieth of bf16's rounding. It is 0 for minus infinity.
INLINE Floats power_of_two(Floats x) {
  Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(((0.0780245f * rest + 0.2260672f) * rest + 0.6958335f) * rest + 0.9999252f, x);
}

INLINE Floats sigmoid(Floats x) { return _mm512_rcp14_ps(1.0f + power_of_two(x * -LOG2_E)); }

INLINE void transpose(Words (&rows)[16]) {
  Words mixed[16];
  UNROLLED for (int i = 0; i < 16; i += 2) {
    mixed[i] = _mm512_unpacklo_epi32(rows[i], rows[i + 1]);
    mixed[i + 1] = _mm512_unpackhi_epi32(rows[i], rows[i + 1]);
  }
  UNROLLED for (int i = 0; i < 16; i += 4) UNROLLED for (int j = 0; j < 2; j++) {
    rows[i + 2 * j] = _mm512_unpacklo_epi64(mixed[i + j], mixed[i + j + 2]);
    rows[i + 2 * j + 1] = _mm512_unpackhi_epi64(mixed[i + j], mixed[i + j + 2]);
  }
  UNROLLED for (int i = 0; i < 16; i += 8) UNROLLED for (int j = i; j < i + 4; j++) {
    mixed[j] = _mm512_shuffle_i32x4(rows[j], rows[j + 4], 0x88);
    mixed[j + 4] = _mm512_shuffle_i32x4(rows[j], rows[j + 4], 0xdd);
  }
  UNROLLED for (int j = 0; j < 8; j++) {
    rows[j] = _mm512_shuffle_i32x4(mixed[j], mixed[j + 8], 0x88);
    rows[j + 8] = _mm512_shuffle_i32x4(mixed[j], mixed[j + 8], 0xdd);
  }
}

// The first touch of a fresh result costs several times less in huge pages. It is only advice, and may fail.
INLINE void prefer_huge_pages(bf16* start, Index count) {
  constexpr Index HUGE_PAGE = 2 << 20;
  const Index from = round_up((Index)start, HUGE_PAGE), to = (Index)(start + count) / HUGE_PAGE * HUGE_PAGE;
  if (to > from) madvise((void*)from, to - from, MADV_HUGEPAGE);
}

// Hands out aligned pieces of memory that the caller owns. Without any, it only counts.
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
