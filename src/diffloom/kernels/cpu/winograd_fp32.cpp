// 3×3 convolutions in fp32 with a quarter of the multiplications (F(4×4, 3×3), at the points 0, ±1, ±2 and infinity).
// The transformed weights would be four times as large as the layer, so each piece is transformed when needed.
#ifndef __AVX512BF16__
#include "winograd.h"

namespace winograd {

constexpr Index MAX_TILES = 132, CHANNELS_AT_ONCE = 128, POINTS = 36;

INLINE void of_pixels(Floats (&to)[6], const Floats (&x)[6]) {
  const Floats a = x[4] - 4.0f * x[2], b = x[3] - 4.0f * x[1], c = x[4] - x[2], d = x[3] - x[1];
  to[0] = 4.0f * x[0] - x[2] + a, to[1] = a + b, to[2] = a - b;
  to[3] = c + 2.0f * d, to[4] = c - 2.0f * d, to[5] = x[5] - x[3] - 4.0f * d;
}

INLINE void of_weights(Floats (&to)[6], const Floats (&w)[3]) {
  const Floats a = (w[0] + w[2]) * (-1.0f / 6), b = w[0] * (1.0f / 24) + w[2] * (1.0f / 6);
  to[0] = w[0] * 0.25f, to[1] = a - w[1] * (1.0f / 6), to[2] = a + w[1] * (1.0f / 6);
  to[3] = b + w[1] * (1.0f / 12), to[4] = b - w[1] * (1.0f / 12), to[5] = w[2];
}

INLINE void of_products(Floats (&to)[4], const Floats (&m)[6]) {
  const Floats a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = m[3] - m[4];
  to[0] = m[0] + a + c, to[1] = b + 2.0f * d, to[2] = a + 4.0f * c, to[3] = b + 8.0f * d + m[5];
}

struct Convolution {
  const Problem p;
  const Index rows = (p.height + 3) / 4, columns = (p.width + 3) / 4, tiles = p.batch * rows * columns;
  const Index block = round_up((tiles - 1) / ((tiles - 1) / MAX_TILES + 1) + 1, ROWS);
  const Index pieces = (p.channels - 1) / CHANNELS_AT_ONCE + 1, piece = round_up((p.channels - 1) / pieces + 1, 16);
  // Padding by one cache line keeps the points of a tile from competing for the same cache set.
  const Index spectrum_step = block * piece + 16, weight_step = piece * PANEL + 16, product_step = block * PANEL + 16;
  float *spectra, *weights, *products;  // [pieces, POINTS, block, piece], [POINTS, panel] and [POINTS, block, PANEL].
  float* blank;
  Index transformed = -1;  // The first tile of the block that `spectra` now holds.

  Convolution(const Problem& given, Arena& arena) : p(given) {
    spectra = arena.take<float>(pieces * POINTS * spectrum_step), weights = arena.take<float>(POINTS * weight_step);
    products = arena.take<float>(POINTS * product_step), blank = arena.take<float>(p.channels);
    if (blank) std::fill_n(blank, p.channels, 0.0f);
  }

  template <class T>
  __attribute__((flatten)) void transform_weights(const T* weight, Index output, Index start, Index count) const {
    for (Index column = 0; column < PANEL; column += LANES)
      for (Index channel = 0; channel < count; channel += LANES) {
        const Index outputs = p.outputs - output - column, channels = count - channel;
        const T* from = weight + (output + column) * p.weights.output_step + (start + channel) * p.weights.channel_step;
        Words taps[9][LANES];  // By channel, with an output in each lane.
        for (int tap = 0; tap < 9; tap++, from += p.weights.tap_step) {
          const bool needs_transpose = p.weights.channel_step == 1;
          const Index step = needs_transpose ? p.weights.output_step : p.weights.channel_step, lines = needs_transpose ? outputs : channels;
          const Mask mask = first(needs_transpose ? channels : outputs);
          Words square[LANES];
          UNROLLED for (int i = 0; i < LANES; i++) {
            __builtin_prefetch(from + i * step + (needs_transpose ? 64 / sizeof(T) : LANES * step), 0, 2);
            square[i] = (Words)load(from + i * step, i < lines ? mask : 0);
          }
          if (needs_transpose) transpose(square);
          UNROLLED for (int i = 0; i < LANES; i++) taps[tap][i] = square[i];
        }
        for (int i = 0; i < LANES; i++) {
          Floats points[6][6];
          both_ways<6, 3, of_weights>(points, [&](int tap) { return (Floats)taps[tap][i]; });
          float* to = weights + place_in_panel(piece, channel + i, column);
          UNROLLED for (int at = 0; at < POINTS; at++) store(to + at * weight_step, points[at / 6][at % 6]);
        }
      }
  }

  __attribute__((flatten)) void transform_tile(Index tile, Index place) const {
    const Index image = tile / columns / rows, top = tile / columns % rows * 4, left = tile % columns * 4;
    const float* from[POINTS];
    for (int at = 0; at < POINTS; at++) {
      const Index index = p.pixel(image, top + at / 6 - 1, left + at % 6 - 1, p.doubles);
      from[at] = index < 0 ? blank : p.input + index * p.channels;
    }
    for (Index channel = 0; channel < p.channels; channel += LANES) {
      const Mask mask = first(p.channels - channel);
      Floats points[6][6];
      both_ways<6, 6, of_pixels>(points, [&](int at) { return load(from[at] + channel, mask); });
      float* to = spectra + channel / piece * POINTS * spectrum_step + place * piece + channel % piece;
      UNROLLED for (int at = 0; at < POINTS; at++) store(to + at * spectrum_step, points[at / 6][at % 6]);
    }
  }

  __attribute__((flatten)) void finish_tile(Index tile, Index output, const float* from) const {
    const Index image = tile / columns / rows, top = tile / columns % rows * 4, left = tile % columns * 4;
    Index pixels[16];
    for (int at = 0; at < 16; at++) pixels[at] = p.pixel(image, top + at / 4, left + at % 4);
    for (Index c = 0; c < std::min<Index>(PANEL, p.outputs - output); c += LANES) {
      const Mask mask = first(p.outputs - output - c);
      const Floats bias = p.bias ? load(p.bias + output + c, mask) : all(0);
      Floats square[4][4];
      both_ways<4, 6, of_products>(square, [&](int at) { return load(from + at * product_step + c); });
      UNROLLED for (int at = 0; at < 16; at++)
        if (pixels[at] >= 0) store(p.output + pixels[at] * p.outputs + output + c, square[at / 4][at % 4] + bias, mask);
    }
  }

  void run(Index first_tile, Index output) {
    const Index count = std::min(block, tiles - first_tile);
    for (Index i = 0; transformed != first_tile && i < round_up(count, ROWS); i++)
      transform_tile(first_tile + std::min(i, count - 1), i);
    transformed = first_tile;
    for (Index start = 0; start < p.channels; start += piece) {
      const Index channels = std::min(piece, p.channels - start);
      p.weights.with_type([&](auto* weight) { transform_weights(weight, output, start, channels); });
      for (Index point = 0; point < POINTS; point++) {
        const float *panel = weights + point * weight_step, *own = spectra + (start / piece * POINTS + point) * spectrum_step;
        Prefetcher prefetcher{(const char*)(panel + weight_step), 1, 4 * weight_step, 0, 512};
        for (Index i = 0; i < count; i += ROWS) {
          const Word* from[ROWS];
          for (int r = 0; r < ROWS; r++) from[r] = (const Word*)(own + (i + r) * piece);
          accumulate<false, PANEL>((Words*)(products + point * product_step + i * PANEL), start == 0, from,
                                   (const Word*)panel, piece, channels, 2 * ROWS * piece, prefetcher);
        }
      }
    }
    for (Index i = 0; i < count; i++) finish_tile(first_tile + i, output, products + i * PANEL);
  }
};

}  // namespace winograd

extern "C" Index convolve_by_winograd(const winograd::Problem& p, char* scratch, Index threads) {
  using namespace winograd;
  Arena needed{nullptr};
  const Convolution sizes(p, needed);
  const Index per_block = round_up(p.outputs, PANEL) / PANEL, blocks = (sizes.tiles - 1) / sizes.block + 1;
  if (!scratch) return needed.used * threads;
  prefer_huge_pages(p.output, p.batch * p.height * p.width * p.outputs);
#pragma omp parallel num_threads(threads)
  {
    Arena arena{scratch + omp_get_thread_num() * needed.used};
    Convolution work(p, arena);
    // Each thread gets consecutive tasks, so that it transforms each block's tiles only once.
#pragma omp for schedule(static)
    for (Index task = 0; task < blocks * per_block; task++) work.run(task / per_block * work.block, task % per_block * PANEL);
  }
  return needed.used * threads;
}
#endif
