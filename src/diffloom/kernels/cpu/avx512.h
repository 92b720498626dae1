// Vector operations for AVX-512, on sixteen floats at a time.
#pragma once

constexpr int LANES = 16, REGISTERS = 32;
using Floats = __m512;
using Words = __m512i;
using Mask = __mmask16;
constexpr Mask WHOLE = 0xffff;

// Returns the mask that selects the first `count` lanes.
INLINE Mask first(Index count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1 << count) - 1; }
INLINE Floats all(float value) { return _mm512_set1_ps(value); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE float sum(Floats values) { return _mm512_reduce_add_ps(values); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load(const float* from, Mask mask = WHOLE) { return _mm512_maskz_loadu_ps(mask, from); }
INLINE Floats load(const bf16* from, Mask mask = WHOLE) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from)), 16);
}
INLINE Floats load(const fp16* from, Mask mask = WHOLE) { return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(mask, from)); }
INLINE void store(float* to, Floats values, Mask mask = WHOLE) { _mm512_mask_storeu_ps(to, mask, values); }

// Returns 2^x, given a function `within` that computes it between 0 and 1. Minus infinity gives 0.
template <class Within>
INLINE Floats scaled_by_whole_part(Floats x, Within within) {
  return _mm512_scalef_ps(within(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)), x);
}

// Multiplies complex numbers that are stored as pairs of lanes. A `direction` of -1 conjugates the second factor.
INLINE Floats rotated(Floats pairs, Floats rotations, float direction) {
  const Floats crossed = _mm512_permute_ps(pairs, 0xb1) * _mm512_movehdup_ps(rotations) * direction;
  return _mm512_fmaddsub_ps(pairs, _mm512_moveldup_ps(rotations), crossed);
}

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
