// Quantizing inputs to unsigned bytes, for matmuls with int8 weights.
#pragma once
#include "vectors.h"

// The scale and the zero point of some quantized values.
struct Range {
  float step;
  int32_t zero;
};

constexpr Index ROTATION_SIZE = 64;

template <class T>
void quantize(const T* from, Index channels, Range range, uint8_t* to);
template <class T>
std::pair<float, float> extremes(const T* from, Index count);
void rotate_channels(const Value* from, Index channels, float* to);

#ifdef __AVX512VNNI__
// Multiplies each block of 64 channels by the regular Hadamard matrix, as three passes of its 4×4 version. A pass
// replaces each of four values by half their sum, minus the value opposite to it. The four are first neighbouring
// lanes, then a vector's quarters, and then four vectors.
void rotate_channels(const Value* from, Index channels, float* to) {
  for (Index c = 0; c < channels; c += ROTATION_SIZE) {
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

// Returns the minimum and maximum of zero and some values. The minimum is NaN if any value is.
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
