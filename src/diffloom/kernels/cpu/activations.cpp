// SiLU and GELU in one pass, optionally gated, forward and backward.
#include "vectors.h"

namespace activations {

// Each activation is computed as x · sigmoid(a x + b x³ + c x⁵).
struct Activation {
  Index rows, width;
  Index is_gated;  // Whether each input row has `width` values, and then the `width` gates that are activated.
  double a, b, c;
  Index is_exact_gelu;  // If so, fp32 uses the normal distribution, which the sigmoid only approximates.
  const Value *input, *gradient;  // If the output's gradient is given, the result is the input's gradient.
  Value* result;
};

INLINE Floats normal_density(Floats x) { return 0.39894228f * power_of_two(x * x * (-0.5f * LOG2_E)); }

// Returns the cumulative normal distribution to within 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Floats normal_distribution(Floats x) {
  const Floats t = 1.0f / (1.0f + 0.2316419f * larger(-x, x));
  const Floats series = ((((1.33027443f * t - 1.82125598f) * t + 1.78147794f) * t - 0.356563782f) * t + 0.31938153f) * t;
  const Floats tail = normal_density(x) * series;
  return x > 0 ? 1.0f - tail : tail;
}

template <bool IS_GATED, bool IS_BACKWARD>
void run(const Activation p, Index threads) {
  const float a = p.a, b = p.b, c = p.c;
  const Index step = p.width * (1 + IS_GATED), gates = step - p.width;
  prefer_huge_pages(p.result, p.rows * (IS_BACKWARD ? step : p.width));
#pragma omp parallel for num_threads(threads) if (p.rows * p.width >= MIN_FOR_THREADS)
  for (Index row = 0; row < p.rows; row++)
    for (Index i = 0; i < p.width; i += LANES) {
      const Mask mask = first(p.width - i);
      const Index in = row * step + i, out = row * p.width + i;
      const Floats x = load(p.input + in + gates, mask), value = IS_GATED ? load(p.input + in, mask) : all(1);
      const Floats square = smaller(x * x, all(49));  // Beyond |x| = 7, the x⁵ term would reverse the curve.
      const bool is_exact = PER_WORD == 1 && p.is_exact_gelu;
      const Floats open = is_exact ? normal_distribution(x) : sigmoid(x * ((c * square + b) * square + a));
      if (!IS_BACKWARD) {
        store(p.result + out, value * x * open, mask);
        continue;
      }
      const Floats gradient = load(p.gradient + out, mask), slope = (5 * c * square + 3 * b) * square + a;
      const Floats rise = is_exact ? normal_density(x) : open * (1.0f - open) * slope;
      if (IS_GATED) store(p.result + in, gradient * x * open, mask);
      store(p.result + in + gates, gradient * value * (open + x * rise), mask);
    }
}

}  // namespace activations

extern "C" Index activate(const activations::Activation& p, char* scratch, Index threads) {
  using namespace activations;
  constexpr decltype(&run<0, 0>) variants[2][2] = {{run<0, 0>, run<0, 1>}, {run<1, 0>, run<1, 1>}};
  if (scratch) variants[p.is_gated][p.gradient != nullptr](p, threads);
  return 0;
}
