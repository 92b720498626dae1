// Vector operations for AVX2, on eight floats at a time.
#pragma once

constexpr int LANES = 8, REGISTERS = 16;
using Floats = __m256;
using Words = __m256i;
using Mask = int;  // The number of active lanes. Masked stores are slow on AMD, so full vectors branch past them.
constexpr Mask WHOLE = 8;

// Returns the mask that selects the first `count` lanes.
INLINE Mask first(Index count) { return std::clamp<Index>(count, 0, 8); }
INLINE Words lanes_of(Mask mask) { return _mm256_cmpgt_epi32(_mm256_set1_epi32(mask), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)); }
INLINE Floats all(float value) { return _mm256_set1_ps(value); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE float sum(Floats values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1), two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats load(const float* from, Mask mask = WHOLE) {
  return __builtin_expect(mask == WHOLE, 1) ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, lanes_of(mask));
}
INLINE __m128i load_halves(const void* from, Mask mask) {
  if (__builtin_expect(mask == WHOLE, 1)) return _mm_loadu_si128((const __m128i*)from);
  __m128i some = {};
  std::memcpy(&some, from, 2 * mask);
  return some;
}
INLINE Floats load(const bf16* from, Mask mask = WHOLE) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from, mask)), 16);
}
INLINE Floats load(const fp16* from, Mask mask = WHOLE) { return _mm256_cvtph_ps(load_halves(from, mask)); }
INLINE void store(float* to, Floats values, Mask mask = WHOLE) {
  __builtin_expect(mask == WHOLE, 1) ? _mm256_storeu_ps(to, values) : _mm256_maskstore_ps(to, lanes_of(mask), values);
}

// Returns 2^x, given a function `within` that computes it between 0 and 1. Minus infinity gives 0, and NaN stays NaN.
template <class Within>
INLINE Floats scaled_by_whole_part(Floats x, Within within) {
  const Floats clamped = smaller(all(128), larger(all(-127), x)), whole = _mm256_floor_ps(clamped);
  return within(clamped - whole) * (Floats)_mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127.0f), 23);
}

// Multiplies complex numbers that are stored as pairs of lanes. A `direction` of -1 conjugates the second factor.
INLINE Floats rotated(Floats pairs, Floats rotations, float direction) {
  const Floats crossed = _mm256_permute_ps(pairs, 0xb1) * _mm256_movehdup_ps(rotations) * direction;
  return _mm256_fmaddsub_ps(pairs, _mm256_moveldup_ps(rotations), crossed);
}

INLINE void transpose(Words (&rows)[8]) {
  Words pairs[8], fours[8];
  UNROLLED for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_epi32(rows[i], rows[i + 1]);
  }
  UNROLLED for (int i = 0; i < 8; i += 4) UNROLLED for (int j = 0; j < 2; j++) {
    fours[i + 2 * j] = _mm256_unpacklo_epi64(pairs[i + j], pairs[i + j + 2]);
    fours[i + 2 * j + 1] = _mm256_unpackhi_epi64(pairs[i + j], pairs[i + j + 2]);
  }
  UNROLLED for (int j = 0; j < 4; j++) {
    rows[j] = _mm256_permute2x128_si256(fours[j], fours[j + 4], 0x20);
    rows[j + 4] = _mm256_permute2x128_si256(fours[j], fours[j + 4], 0x31);
  }
}
