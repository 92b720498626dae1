// Turning inputs into unsigned bytes, for products with int8 weights.
#pragma once
#include "vectors.h"

struct Range {
  float step;
  int32_t zero;
};

constexpr Index TURNED_TOGETHER = 64;

template <class T>
void quantize(const T* from, Index channels, Range range, uint8_t* to);
template <class T>
std::pair<float, float> extremes(const T* from, Index count);
void turn(const Value* from, Index channels, float* to);

#ifdef __AVX512VNNI__
// Multiplies each block of channels by the regular Hadamard matrix. That is three times the same for groups of four:
// half their sum, less each one's mirror image. The groups are within a vector's quarters, those, and four vectors.
void turn(const Value* from, Index channels, float* to) {
  for (Index c = 0; c < channels; c += TURNED_TOGETHER) {
    Floats parts[4];
    for (Index i = 0; i < 4; i++) {
      Floats values = load(from + c + 16 * i), mirrored = _mm512_permute_ps(values, 0x1b), pairs = values + mirrored;
      values = (pairs + _mm512_permute_ps(pairs, 0xb1)) * 0.5f - mirrored;
      mirrored = _mm512_shuffle_f32x4(values, values, 0x1b), pairs = values + mirrored;
      parts[i] = (pairs + _mm512_shuffle_f32x4(pairs, pairs, 0xb1)) * 0.5f - mirrored;
    }
    const Floats half = (parts[0] + parts[1] + parts[2] + parts[3]) * 0.5f;
    for (Index i = 0; i < 4; i++) store(to + c + 16 * i, half - parts[3 - i]);
  }
}

template <class T>
void quantize(const T* from, Index channels, Range range, uint8_t* to) {
  const float factor = 1 / range.step, middle = range.zero + 0.5f;
  for (Index c = 0; c < channels; c += 16) {
    Words codes = _mm512_cvttps_epi32(load(from + c, first(channels - c)) * factor + middle);
    _mm_mask_storeu_epi8(to + c, first(round_up(channels, 4) - c), _mm512_cvtusepi32_epi8(codes));
  }
}

// The lowest and the highest of zero and some values. A NaN among them makes the first one NaN.
template <class T>
std::pair<float, float> extremes(const T* from, Index count) {
  Floats low = all(0), high = all(1e-12f);
  Mask is_nan = 0;
  for (Index i = 0; i < count; i += 16) {
    Floats values = load(from + i, first(count - i));
    low = _mm512_min_ps(low, values), high = larger(high, values);
    is_nan |= _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
  }
  return {is_nan ? NAN : _mm512_reduce_min_ps(low), _mm512_reduce_max_ps(high)};
}
#endif
