// An RMS norm that is fused with a rotary embedding, and a group norm that is fused with a SiLU.
#include "vectors.h"

namespace norms {

constexpr Index PIXELS_AT_ONCE = 256;

// An RMS norm over the last dimension of [batch, tokens, heads, width].
struct RmsNorm {
  Index rows, tokens, heads, width;
  double eps;
  const Value *input, *weight, *bias;  // The last two may be null.
  const float* rope;                   // A cosine and a sine for each token and pair of channels, or null.
  const Value* gradient;               // If the output's gradient is given, the result is the input's gradient.
  Value* result;
};

// A group norm over [batch, pixels, channels], followed by a SiLU.
struct GroupNorm {
  Index batch, pixels, channels, groups;
  double eps;
  const Value *input, *weight, *bias;
  Value* result;
};

#define EACH_PIECE(width) \
  for (Index i = 0; i < (width); i += LANES) \
    if (const Mask mask = first((width) - i); true)

void normalise_row(const RmsNorm p, Index row) {
  const Index at = row * p.width;
  const float* rope = p.rope ? p.rope + row / p.heads % p.tokens * p.width : nullptr;
  auto weight = [&](Index i, Mask mask) { return p.weight ? load(p.weight + i, mask) : all(1); };
  Floats squares = all(0), overlap = all(0);
  EACH_PIECE(p.width) squares += load(p.input + at + i, mask) * load(p.input + at + i, mask);
  const float factor = 1 / std::sqrt(sum(squares) / p.width + (float)p.eps);
  if (!p.gradient) {
    EACH_PIECE(p.width) {
      Floats values = load(p.input + at + i, mask) * factor * weight(i, mask);
      if (p.bias) values += load(p.bias + i, mask);
      store(p.result + at + i, rope ? rotated(values, load(rope + i, mask), 1) : values, mask);
    }
    return;
  }
  auto gradient = [&](Index i, Mask mask) {
    const Floats values = load(p.gradient + at + i, mask);
    return (rope ? rotated(values, load(rope + i, mask), -1) : values) * weight(i, mask);
  };
  EACH_PIECE(p.width) overlap += gradient(i, mask) * load(p.input + at + i, mask);
  const float along = sum(overlap) * factor * factor / p.width;
  EACH_PIECE(p.width) store(p.result + at + i, (gradient(i, mask) - load(p.input + at + i, mask) * along) * factor, mask);
}

// Writes each channel's mean over some pixels, and then its summed squared deviation. Subtracting the first pixel
// keeps a large mean from swamping the deviation.
void measure(const Value* input, Index pixels, Index channels, float* moments) {
  float* squares = moments + channels;
  std::fill_n(moments, 2 * channels, 0.0f);
  for (Index pixel = 0; pixel < pixels; pixel++) EACH_PIECE(channels) {
      const Floats offset = load(input + pixel * channels + i, mask) - load(input + i, mask);
      store(moments + i, load(moments + i, mask) + offset, mask);
      store(squares + i, load(squares + i, mask) + offset * offset, mask);
    }
  EACH_PIECE(channels) {
    const Floats total = load(moments + i, mask), mean = total / (float)pixels;
    store(moments + i, load(input + i, mask) + mean, mask), store(squares + i, load(squares + i, mask) - total * mean, mask);
  }
}

INLINE float widened(Value value) { return load(&value, 1)[0]; }

}  // namespace norms

extern "C" Index rms_norm(const norms::RmsNorm& p, char* scratch, Index threads) {
  if (!scratch) return 0;
  prefer_huge_pages(p.result, p.rows * p.width);
#pragma omp parallel for num_threads(threads) if (p.rows * p.width >= MIN_FOR_THREADS)
  for (Index row = 0; row < p.rows; row++) norms::normalise_row(p, row);
  return 0;
}

extern "C" Index group_norm_and_silu(const norms::GroupNorm& given, char* scratch, Index threads) {
  using namespace norms;
  const GroupNorm p = given;
  const Index pieces = round_up(p.pixels, PIXELS_AT_ONCE) / PIXELS_AT_ONCE, width = p.channels / p.groups;
  Arena arena{scratch};
  float* moments = arena.take<float>(p.batch * pieces * 2 * p.channels);
  float *factors = arena.take<float>(p.batch * p.channels), *offsets = arena.take<float>(p.batch * p.channels);
  if (!scratch) return arena.used;
  auto length = [&](Index piece) { return std::min(PIXELS_AT_ONCE, p.pixels - piece * PIXELS_AT_ONCE); };
  prefer_huge_pages(p.result, p.batch * p.pixels * p.channels);
#pragma omp parallel num_threads(threads) if (p.batch * p.pixels * p.channels >= MIN_FOR_THREADS)
  {
#pragma omp for collapse(2)
    for (Index image = 0; image < p.batch; image++)
      for (Index piece = 0; piece < pieces; piece++)
        measure(p.input + (image * p.pixels + piece * PIXELS_AT_ONCE) * p.channels, length(piece), p.channels,
                moments + (image * pieces + piece) * 2 * p.channels);
#pragma omp for collapse(2)
    for (Index image = 0; image < p.batch; image++)
      for (Index start = 0; start < p.channels; start += width) {
        double total = 0, squares = 0;
        for (Index piece = 0; piece < pieces; piece++)
          for (Index c = start; c < start + width; c++) {
            const float* own = moments + (image * pieces + piece) * 2 * p.channels + c;
            total += (double)*own * length(piece), squares += own[p.channels] + (double)*own * *own * length(piece);
          }
        const double mean = total / (p.pixels * width), variance = squares / (p.pixels * width) - mean * mean;
        for (Index c = start, at = image * p.channels + c; c < start + width; c++, at++) {
          factors[at] = widened(p.weight[c]) / std::sqrt(std::max(variance, 0.0) + p.eps);
          offsets[at] = widened(p.bias[c]) - mean * factors[at];
        }
      }
#pragma omp for
    for (Index pixel = 0; pixel < p.batch * p.pixels; pixel++) {
      const Index at = pixel * p.channels, own = pixel / p.pixels * p.channels;
      EACH_PIECE(p.channels) {
        const Floats x = load(p.input + at + i, mask) * load(factors + own + i, mask) + load(offsets + own + i, mask);
        store(p.result + at + i, x * sigmoid(x), mask);
      }
    }
  }
  return arena.used;
}
