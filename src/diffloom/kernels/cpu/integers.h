// Turning inputs into unsigned bytes, for products with int8 weights.
#pragma once
#include "vectors.h"

struct Range {
  float step;
  int32_t zero;
};

void quantize(const Value* from, Index channels, Range range, uint8_t* to);
std::pair<float, float> extremes(const Value* from, Index count);

#ifdef __AVX512VNNI__
void quantize(const Value* from, Index channels, Range range, uint8_t* to) {
  const float factor = 1 / range.step, middle = range.zero + 0.5f;
  for (Index c = 0; c < channels; c += 16) {
    Words codes = _mm512_cvttps_epi32(load(from + c, first(channels - c)) * factor + middle);
    _mm_mask_storeu_epi8(to + c, first(round_up(channels, 4) - c), _mm512_cvtusepi32_epi8(codes));
  }
}

// The lowest and the highest of zero and some values. A NaN among them makes the first one NaN.
std::pair<float, float> extremes(const Value* from, Index count) {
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
