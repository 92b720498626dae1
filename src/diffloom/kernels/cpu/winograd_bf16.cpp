// 3×3 convolutions in bf16 with 4 multiplications instead of 9 (Lavin and Gray 2016, F(2×2, 3×3)).
// Rounding the transformed inputs and weights gives 2.5 times the error of rounding the output alone.
// Requires multiples of 32 channels and of PANEL outputs, channels-last weights, and `doubles` to be false.
#ifdef __AVX512BF16__
#include "winograd.h"

namespace winograd {

constexpr Index TILES = 48, POINTS = 16;

INLINE void of_pixels(Floats (&to)[4], const Floats (&x)[4]) {
  to[0] = x[0] - x[2], to[1] = x[1] + x[2], to[2] = x[2] - x[1], to[3] = x[1] - x[3];
}

INLINE void of_weights(Floats (&to)[4], const Floats (&w)[3]) {
  to[0] = w[0], to[1] = (w[0] + w[2] + w[1]) * 0.5f, to[2] = (w[0] + w[2] - w[1]) * 0.5f, to[3] = w[2];
}

INLINE void of_products(Floats (&to)[2], const Floats (&m)[4]) { to[0] = m[0] + m[1] + m[2], to[1] = m[1] - m[2] - m[3]; }

// Transforms 32 channels of a square tile, and stores its points `step` words apart.
template <int FROM, void transform(Floats (&)[4], const Floats (&)[FROM]), class Read>
INLINE void to_points(Word* to, Index step, Read read) {
  Floats even[4][4], odd[4][4];
  both_ways<4, FROM, transform>(even, [&](int at) { return part_of(read(at), 0); });
  both_ways<4, FROM, transform>(odd, [&](int at) { return part_of(read(at), 1); });
  UNROLLED for (int at = 0; at < POINTS; at++)
    _mm512_store_si512(to + at * step, packed({even[at / 4][at % 4], odd[at / 4][at % 4]}));
}

struct Convolution {
  const Problem p;
  const Index words = p.channels / 2, rows = (p.height + 1) / 2, columns = (p.width + 1) / 2;
  const Index tiles = p.batch * rows * columns;
  // Padding by one cache line keeps the points of a tile from competing for the same cache set.
  const Index spectrum_step = TILES * words + 16, product_step = TILES * PANEL + 16;
  Word *weights, *spectra;  // [panels, POINTS, words, PANEL], and for each thread [POINTS, TILES, words].
  float* products;          // For each thread [POINTS, TILES, PANEL].
  bf16* blank;

  Convolution(const Problem& given, Arena& arena, Index threads) : p(given) {
    weights = arena.take<Word>(POINTS * words * p.outputs), blank = arena.take<bf16>(p.channels);
    spectra = arena.take<Word>(threads * POINTS * spectrum_step);
    products = arena.take<float>(threads * POINTS * product_step);
  }

  __attribute__((flatten)) void transform_weights(Index output) const {
    for (Index word = 0; word < words; word += 16) {
      Words squares[POINTS][16];
      for (int i = 0; i < 16; i++) {
        const bf16* from = (const bf16*)p.weights.data + (output + i) * 9 * p.channels + 2 * word;
        for (int tap = 0; tap < 9; tap++) __builtin_prefetch(from + tap * p.channels + 32, 0, 2);
        to_points<3, of_weights>((Word*)&squares[0][i], 256, [&](int at) { return _mm512_loadu_si512(from + at * p.channels); });
      }
      for (Index point = 0; point < POINTS; point++) {
        transpose(squares[point]);
        Word* to = weights + ((output / PANEL * POINTS + point) * words + word) * PANEL + output % PANEL;
        UNROLLED for (int i = 0; i < 16; i++) _mm512_store_si512(to + i * PANEL, squares[point][i]);
      }
    }
  }

  __attribute__((flatten)) void transform_tile(Index tile, Word* to) const {
    const Index image = tile / columns / rows, top = tile / columns % rows * 2, left = tile % columns * 2;
    const bf16* from[POINTS];
    for (int at = 0; at < POINTS; at++) {
      const Index index = p.pixel(image, top + at / 4 - 1, left + at % 4 - 1);
      from[at] = index < 0 ? blank : p.input + index * p.channels;
    }
    for (Index word = 0; word < words; word += 16) {
      UNROLLED for (int at : {10, 11, 14, 15}) __builtin_prefetch(from[at] + 2 * word + 4 * p.channels);
      to_points<4, of_pixels>(to + word, spectrum_step, [&](int at) { return _mm512_loadu_si512(from[at] + 2 * word); });
    }
  }

  __attribute__((flatten)) void finish_tile(Index tile, Index output, const float* from) const {
    const Index image = tile / columns / rows, top = tile / columns % rows * 2, left = tile % columns * 2;
    for (Index c = 0; c < PANEL; c += 16) {
      Floats square[2][2];
      both_ways<2, 4, of_products>(square, [&](int at) { return load(from + at * product_step + c); });
      const Floats bias = p.bias ? load(p.bias + output + c) : all(0);
      UNROLLED for (int at = 0; at < 4; at++)
        if (const Index index = p.pixel(image, top + at / 2, left + at % 2); index >= 0)
          store(p.output + index * p.outputs + output + c, square[at / 2][at % 2] + bias);
    }
  }

  void run_tiles(Index start, Index first_output, Index output_step) const {
    Word* own = spectra + omp_get_thread_num() * POINTS * spectrum_step;
    float* sums = products + omp_get_thread_num() * POINTS * product_step;
    const Index count = std::min(TILES, tiles - start);
    for (Index i = 0; i < round_up(count, ROWS); i++) transform_tile(start + std::min(i, count - 1), own + i * words);
    for (Index output = first_output; output < p.outputs; output += output_step) {
      for (Index point = 0; point < POINTS; point++) {
        const Word* panel = weights + (output * POINTS + point * PANEL) * words;
        Prefetcher prefetcher{(const char*)(panel + words * PANEL), 1, 4 * words * PANEL, 0, 512};
        for (Index i = 0; i < count; i += ROWS) {
          const Word* from[ROWS];
          for (int r = 0; r < ROWS; r++) from[r] = own + point * spectrum_step + (i + r) * words;
          accumulate<false, PANEL>((Words*)(sums + point * product_step + i * PANEL), true, from, panel, words, words,
                                   ROWS * words, prefetcher);
        }
      }
      for (Index i = 0; i < count; i++) finish_tile(start + i, output, sums + i * PANEL);
    }
  }
};

}  // namespace winograd

extern "C" Index convolve_by_winograd(const winograd::Problem& p, char* scratch, Index threads) {
  Arena arena{scratch};
  const winograd::Convolution work(p, arena, threads);
  if (!scratch) return arena.used;
  std::fill_n(work.blank, p.channels, 0);
  prefer_huge_pages(p.output, p.batch * p.height * p.width * p.outputs);
  // If there are too few tiles for all threads, several threads transform the same tiles and split the outputs.
  const Index shares = std::clamp<Index>(3 * threads * winograd::TILES / work.tiles, 1, p.outputs / panels::PANEL);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(dynamic, 4)
    for (Index output = 0; output < p.outputs; output += 16) work.transform_weights(output);
#pragma omp for schedule(dynamic) collapse(2)
    for (Index start = 0; start < work.tiles; start += winograd::TILES)
      for (Index share = 0; share < shares; share++) work.run_tiles(start, share * panels::PANEL, shares * panels::PANEL);
  }
  return arena.used;
}
#endif
