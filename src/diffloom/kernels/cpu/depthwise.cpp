// A SiLU, a depthwise 3×3 convolution and a gate in one pass, which keeps three image rows in the cache.
#include "vectors.h"

namespace depthwise {

constexpr Index CHANNELS_AT_ONCE = 128;

// Each input pixel has `channels` values, and then as many gates.
struct Problem {
  Index batch, height, width, channels;
  const Value *input, *weight, *bias;  // The weights are [9, 2 × channels].
  Value* result;
};

void run(const Problem p, Index image, Index start, float* rows) {
  const Index count = std::min(CHANNELS_AT_ONCE, p.channels - start), pixel_step = 2 * CHANNELS_AT_ONCE;
  const Index row_step = (p.width + 2) * pixel_step;
  std::fill_n(rows, 3 * row_step, 0.0f);
  for (Index y = 0; y <= p.height; y++) {
    float* to = rows + y % 3 * row_step + pixel_step;
    if (y == p.height) std::fill_n(to, p.width * pixel_step, 0.0f);
    for (Index x = 0; x < p.width && y < p.height; x++)
      for (Index half = 0; half < 2; half++) {
        const Value* from = p.input + (((image * p.height + y) * p.width + x) * 2 + half) * p.channels + start;
        for (Index c = 0; c < count; c += LANES) {
          __builtin_prefetch(from + c + 4 * p.channels);
          const Floats value = load(from + c, first(count - c));
          store(to + x * pixel_step + half * CHANNELS_AT_ONCE + c, value * sigmoid(value));
        }
      }
    for (Index c = 0; y && c < count; c += LANES) {  // The row above is now complete.
      const Mask mask = first(count - c);
      Floats taps[2][9], biases[2];
      UNROLLED for (int half = 0; half < 2; half++) {
        biases[half] = load(p.bias + half * p.channels + start + c, mask);
        UNROLLED for (int tap = 0; tap < 9; tap++) taps[half][tap] = load(p.weight + (2 * tap + half) * p.channels + start + c, mask);
      }
      const float* near[3] = {rows + (y + 1) % 3 * row_step, rows + (y + 2) % 3 * row_step, rows + y % 3 * row_step};
      for (Index x = 0; x < p.width; x++) {
        Floats sums[2] = {biases[0], biases[1]};
        UNROLLED for (int tap = 0; tap < 9; tap++) UNROLLED for (int half = 0; half < 2; half++)
          sums[half] += taps[half][tap] * load(near[tap / 3] + (x + tap % 3) * pixel_step + half * CHANNELS_AT_ONCE + c);
        Value* result = p.result + ((image * p.height + y - 1) * p.width + x) * p.channels + start + c;
        store(result, sums[0] * sums[1] * sigmoid(sums[1]), mask);
      }
    }
  }
}

}  // namespace depthwise

extern "C" Index mix_and_gate(const depthwise::Problem& p, char* scratch, Index threads) {
  using namespace depthwise;
  const Index floats = 3 * (p.width + 2) * 2 * CHANNELS_AT_ONCE;
  if (!scratch) return threads * floats * sizeof(float);
  prefer_huge_pages(p.result, p.batch * p.height * p.width * p.channels);
#pragma omp parallel for collapse(2) num_threads(threads) if (p.height * p.width * p.channels >= MIN_FOR_THREADS)
  for (Index image = 0; image < p.batch; image++)
    for (Index start = 0; start < p.channels; start += CHANNELS_AT_ONCE)
      run(p, image, start, (float*)scratch + omp_get_thread_num() * floats);
  return 0;
}
