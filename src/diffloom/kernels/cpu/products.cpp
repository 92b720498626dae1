// Linear layers and convolutions on channels-last pictures, in bf16 or int8.
// Each lane is an output channel. bf16 weights are laid out for that piece by piece, and so stay as stock has them.
// The order of each sum is fixed, so a result depends on neither the batch nor the threads.
#include <omp.h>

#include <atomic>

#include "panels.h"

namespace products {

using namespace panels;

constexpr Index MOST_STEPS = 1024, MOST_ROWS = 1536, FEWEST_ROWS = 192;  // A panel and its sums fit the L2 cache.

struct Problem {
  Index batch, height, width, channels, outputs;
  Index side, stride;  // Of the square kernel, which is padded by side / 2.
  Index doubles;       // Whether each pixel is first repeated 2×2.
  Index adds;          // Whether the output is added to.
  const bf16* input;
  const bf16* bias;  // Or null.
  bf16* output;
  const void* weight;
  Index output_step, tap_step, channel_step;  // Of bf16 weights. The first or the last is 1.
  const float* scales;                        // Of int8 weights, which are [panels, taps, words, PANEL].
  const int32_t* weight_sums;
};

struct Range {
  float step;
  int32_t zero;
};

void quantize(const bf16* from, Index channels, Range range, uint8_t* to) {
  const float factor = 1 / range.step, middle = range.zero + 0.5f;
  for (Index c = 0; c < channels; c += 16) {
    Words codes = _mm512_cvttps_epi32(load(from + c, first(channels - c)) * factor + middle);
    _mm_mask_storeu_epi8(to + c, first(round_up(channels, 4) - c), _mm512_cvtusepi32_epi8(codes));
  }
}

// The lowest and the highest of zero and some values. A NaN among them makes the first one NaN.
std::pair<float, float> extremes(const bf16* from, Index count) {
  Floats low = all(0), high = all(1e-12f);
  Mask is_nan = 0;
  for (Index i = 0; i < count; i += 16) {
    Floats values = load(from + i, first(count - i));
    low = _mm512_min_ps(low, values), high = larger(high, values);
    is_nan |= _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
  }
  return {is_nan ? NAN : _mm512_reduce_min_ps(low), _mm512_reduce_max_ps(high)};
}

template <bool INT8>
struct Product {
  const Problem& p;
  // After doubling, each of an output's four phases sees only 2×2 pixels, so the weights that meet one are added up.
  const Index side = p.doubles ? 2 : p.side, phases = p.doubles ? 4 : 1;
  const Index height = (p.height - 1) / p.stride + 1, width = (p.width - 1) / p.stride + 1;
  const Index rows = p.batch * height * width, pixels = p.batch * p.height * p.width;
  const Index words = INT8 ? round_up(p.channels, 4) / 4 : p.channels / 2, steps = side * side * words;
  const Index steps_at_once = (steps - 1) / ((steps - 1) / MOST_STEPS + 1) + 1;
  Word *input, *blanks, *laid_out;
  Words* partial_sums;
  Range* ranges;
  std::pair<float, float>* line_extremes;

  Product(const Problem& p, Arena& arena, Index threads) : p(p) {
    input = INT8 ? arena.take<Word>(pixels * words) : (Word*)p.input;
    blanks = arena.take<Word>(p.batch * side * words), ranges = arena.take<Range>(INT8 * (side == 1 ? pixels : p.batch));
    line_extremes = arena.take<std::pair<float, float>>(p.batch * p.height);
    laid_out = arena.take<Word>(!INT8 * threads * MOST_STEPS * PANEL);
    partial_sums = arena.take<Words>(threads * MOST_ROWS * PANEL / 16);
  }

  void quantize_by_token() {
#pragma omp for
    for (Index row = 0; row < pixels; row++) {
      auto [low, high] = extremes(p.input + row * p.channels, p.channels);
      ranges[row] = {std::max(-low, high) / 127, 128};
      quantize(p.input + row * p.channels, p.channels, ranges[row], (uint8_t*)(input + row * words));
    }
  }

  // After a SiLU the range is lopsided, so zero is not put in the middle.
  void quantize_by_picture() {
#pragma omp for
    for (Index line = 0; line < p.batch * p.height; line++)
      line_extremes[line] = extremes(p.input + line * p.width * p.channels, p.width * p.channels);
#pragma omp for
    for (Index picture = 0; picture < p.batch; picture++) {
      float low = 0, high = 0;
      for (Index y = 0; y < p.height; y++) {
        auto [own_low, own_high] = line_extremes[picture * p.height + y];
        low = std::isnan(own_low) ? NAN : std::min(low, own_low), high = std::max(high, own_high);
      }
      const float step = (high - low) / 253;
      ranges[picture] = {step, std::isfinite(step) ? (int32_t)std::nearbyint(-low / step) + 1 : 0};
      std::memset(blanks + picture * side * words, ranges[picture].zero, 4 * side * words);
    }
#pragma omp for
    for (Index pixel = 0; pixel < pixels; pixel++)
      quantize(p.input + pixel * p.channels, p.channels, ranges[pixel / (p.height * p.width)],
               (uint8_t*)(input + pixel * words));
  }

  // Up to 16 words of one output channel at one tap.
  INLINE Words weight_words(const bf16* from, Index tap, Index phase, Mask mask) const {
    if (!p.doubles) return _mm512_maskz_loadu_epi32(mask, from + tap * p.tap_step);
    Floats even = all(0), odd = all(0);
    for (Index y = 0; y < 3; y++)
      for (Index x = 0; x < 3; x++)
        if ((y + 1 - phase / 2) / 2 == tap / 2 && (x + 1 - phase % 2) / 2 == tap % 2) {
          Words pairs = _mm512_maskz_loadu_epi32(mask, from + (3 * y + x) * p.tap_step);
          even += (Floats)_mm512_slli_epi32(pairs, 16), odd += (Floats)(pairs & _mm512_set1_epi32(0xffff0000));
        }
    return paired(even, odd);
  }

  void lay_out(Index output, Index columns, Index phase, Index tap, Index word, Index count, Word* to) const {
    const bf16* from = (const bf16*)p.weight + output * p.output_step + 2 * word * p.channel_step;
    if (p.channel_step != 1) {
      from += tap * p.tap_step;
      for (Index i = 0; i < count; i++, from += 2 * p.channel_step)
        for (Index c = 0; c < columns; c += 16) {
          __builtin_prefetch(from + (16 + c / 16 % 2) * p.channel_step + c / 32 * 32);
          Mask mask = first(columns - c);
          _mm512_store_si512(to + i * PANEL + c, paired(load(from + c, mask), load(from + p.channel_step + c, mask)));
        }
      return;
    }
    for (Index c = 0; c < columns; c += 16)
      for (Index start = 0; start < count; start += 16) {
        Words square[16];
        UNROLLED for (int i = 0; i < 16; i++) {
          const bf16* own = from + (c + i) * p.output_step + 2 * start;
          __builtin_prefetch(own + tap * p.tap_step + 128);
          square[i] = weight_words(own, tap, phase, c + i < columns ? first(count - start) : 0);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < 16; i++)
          if (start + i < count) _mm512_store_si512(to + (start + i) * PANEL + c, square[i]);
      }
  }

  // Visits the steps from `start` to `stop`, some taps at a time.
  template <class Visit>
  INLINE void by_taps(Index taps, Index start, Index stop, Visit visit) const {
    const Index span = taps * words;
    for (Index tap = start / span * taps, word = start % span, count; start < stop; start += count, tap += taps, word = 0)
      visit(tap, word, count = std::min(span - word, stop - start), start);
  }

  struct Place {
    Index picture, y, x;
  };

  template <int N>
  void multiply(Index top, Index bottom, Index output, Index phase, Index start, Index stop, const Word* panel,
                Words* partial, Lookahead coming) const {
    const Index reach_up = p.doubles ? 1 - phase / 2 : side / 2, reach_left = p.doubles ? 1 - phase % 2 : side / 2;
    Place next = {top / width / height, top / width % height, top % width}, places[ROWS];
    for (Index row = top; row < bottom; row += ROWS) {
      for (int r = 0; r < ROWS; r++) {  // Beyond the end, the last row is computed again.
        places[r] = next;
        if (row + r + 1 < bottom && ++next.x == width && (next.x = 0, ++next.y == height)) next.y = 0, next.picture++;
      }
      Words* sums = steps_at_once < steps ? partial + (row - top) * N : partial;
      // Away from the edges, the pixels under one row of the kernel follow each other in memory.
      bool is_inner = true;
      for (auto& place : places)
        is_inner &= place.x * p.stride >= reach_left && place.x * p.stride + side - reach_left <= p.width;
      by_taps(is_inner ? side : 1, start, stop, [&](Index tap, Index word, Index count, Index step) {
        const Word* from[ROWS];
        const Index down = (tap >= side) + (tap >= 2 * side), right = tap - down * side;
        UNROLLED for (int r = 0; r < ROWS; r++) {
          const uint64_t y = places[r].y * p.stride + down - reach_up, x = places[r].x * p.stride + right - reach_left;
          const bool is_inside = y < (uint64_t)p.height && x < (uint64_t)p.width;
          from[r] = word + (is_inside ? input + ((places[r].picture * p.height + y) * p.width + x) * words
                                      : blanks + places[r].picture * side * words);
        }
        accumulate<INT8, N>(sums, step == 0, from, panel + (step - start) * PANEL, count, ROWS * p.stride * words, coming);
      });
      if (stop == steps) finish<N>(sums, places, row, std::min<Index>(ROWS, bottom - row), output, phase);
    }
  }

  template <int N>
  INLINE void finish(const Words* sums, const Place* places, Index row, Index count, Index output, Index phase) const {
    bf16* to[ROWS];
    for (Index r = 0; r < count; r++) {
      auto [picture, y, x] = places[r];
      Index pixel = p.doubles ? ((picture * height + y) * 2 + phase / 2) * 2 * width + 2 * x + phase % 2 : row + r;
      to[r] = p.output + pixel * p.outputs + output;
      UNROLLED for (int v = 0; v < N; v += 2) __builtin_prefetch(to[r] + ROWS * p.outputs * (1 + p.doubles) + 16 * v, 1);
    }
    UNROLLED for (int v = 0; v < N; v++) {
      const Index own = output + 16 * v;
      const Mask mask = first(p.outputs - own);
      const Floats bias = p.bias ? load(p.bias + own, mask) : all(0);
      for (Index r = 0; r < count; r++) {
        Floats values = (Floats)sums[r * N + v];
        if (INT8) {
          const Range range = ranges[side == 1 ? row + r : places[r].picture];
          Words shift = _mm512_mullo_epi32(_mm512_maskz_loadu_epi32(mask, p.weight_sums + own),
                                           _mm512_set1_epi32(range.zero));
          values = _mm512_cvtepi32_ps(_mm512_sub_epi32((Words)values, shift)) * load(p.scales + own, mask) * range.step;
        }
        store(to[r] + 16 * v, values + (p.adds ? load(to[r] + 16 * v, mask) : bias), mask);
      }
    }
  }

  Lookahead weights_of(Index output, Index start) const {
    const Index count = std::min(steps_at_once, steps - start);
    if (INT8) return {(char*)((Word*)p.weight + output * steps + start * PANEL), 1, 4 * count * PANEL};
    const char* from = (char*)((bf16*)p.weight + output * p.output_step + 2 * start * p.channel_step);
    if (p.channel_step == 1) return {from, PANEL * !p.doubles, 4 * count, 2 * p.output_step};
    return {from, 2 * count * (side == 1), 2 * PANEL, 2 * p.channel_step};
  }

  void run_panel(Index top, Index bottom, Index output, Index phase, Index next_output) const {
    constexpr decltype(&Product::multiply<1>) ways[] = {&Product::multiply<1>, &Product::multiply<2>,
                                                        &Product::multiply<3>, &Product::multiply<4>};
    const Index columns = std::min<Index>(PANEL, p.outputs - output), thread = omp_get_thread_num();
    for (Index start = 0; start < steps; start += steps_at_once) {
      const Index stop = std::min(steps, start + steps_at_once);
      Word* panel = INT8 ? (Word*)p.weight + output * steps + start * PANEL : laid_out + thread * MOST_STEPS * PANEL;
      if (!INT8)
        by_taps(1, start, stop, [&](Index tap, Index word, Index count, Index step) {
          lay_out(output, columns, phase, tap, word, count, panel + (step - start) * PANEL);
        });
      (this->*ways[(columns - 1) / 16])(top, bottom, output, phase, start, stop, panel,
                                        partial_sums + thread * MOST_ROWS * PANEL / 16,
                                        stop < steps ? weights_of(output, stop) : weights_of(next_output, 0));
    }
  }

  void run(Index threads) {
    const Index per_block = phases * round_up(p.outputs, PANEL) / PANEL;
    Index blocks = (rows - 1) / MOST_ROWS + 1;
    while (blocks * per_block < 8 * threads && rows / (blocks + 1) >= FEWEST_ROWS) blocks++;
    const Index block = round_up((rows - 1) / blocks + 1, ROWS);
    prefer_huge_pages(p.output, rows * phases * p.outputs);
    if (!INT8) std::fill_n(blanks, p.batch * side * words, 0);
    auto output_of = [&](Index task) { return task % per_block / phases * PANEL; };
    std::atomic<Index> taken = 0;
#pragma omp parallel num_threads(threads)
    {
      if (INT8) side == 1 ? quantize_by_token() : quantize_by_picture();
      for (Index task = omp_get_thread_num(), next; task < round_up(rows, block) / block * per_block; task = next) {
        const Index top = task / per_block * block;
        next = omp_get_num_threads() + taken++;
        run_panel(top, std::min(rows, top + block), output_of(task), task % phases, output_of(next));
      }
    }
  }
};

template <bool INT8>
Index run(const Problem& p, char* scratch, Index threads) {
  Arena arena{scratch};
  Product<INT8> product(p, arena, threads);
  if (scratch) product.run(threads);
  return arena.used;
}

}  // namespace products

extern "C" Index multiply(const products::Problem& p, char* scratch, Index threads) {
  return (p.scales ? products::run<true> : products::run<false>)(p, scratch, threads);
}
