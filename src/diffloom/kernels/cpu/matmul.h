// Linear layers and convolutions on channels-last images, in fp32, bf16 or int8.
// Each lane is an output channel. Float weights are packed for that piece by piece, so they stay in torch's layout.
// The order of each sum is fixed, so a result depends on neither the batch size nor the number of threads.
#pragma once
#include <atomic>

#include "integers.h"
#include "panels.h"

namespace matmul {

using namespace panels;

constexpr Index MAX_STEPS = 64 * LANES, MAX_ROWS = 1536, MIN_ROWS = 192;  // A panel and its sums fit the L2 cache.

struct Problem {
  Index batch, height, width, channels, outputs;
  const Value *input, *bias;  // The bias may be null.
  Value* output;
  Weights weights;
  Index side, stride;   // The size and stride of the square kernel. The padding is side / 2.
  Index doubles;        // Whether the input is first upsampled by repeating each pixel 2×2.
  Index adds;           // Whether the result is added to the output, instead of to the bias.
  const float* scales;  // Each output's scale, if the weights are int8. Those are [panels, taps, words, PANEL].
  const int32_t* weight_sums;
};

template <bool INT8>
struct Matmul {
  const Problem& p;
  // After upsampling, each of the four output pixels of an input pixel (its phases) reads only 2×2 distinct pixels.
  // So the weights that fall on the same pixel are added up.
  const Index side = p.doubles ? 2 : p.side, phases = p.doubles ? 4 : 1;
  const Index height = (p.height - 1) / p.stride + 1, width = (p.width - 1) / p.stride + 1;
  const Index rows = p.batch * height * width, pixels = p.batch * p.height * p.width;
  const Index words = INT8 ? round_up(p.channels, 4) / 4 : p.channels / PER_WORD, steps = side * side * words;
  const Index steps_at_once = (steps - 1) / ((steps - 1) / MAX_STEPS + 1) + 1;
  Word *input, *blanks, *laid_out;
  Words* partial_sums;
  Range* ranges;
  float* rotated_rows;
  std::pair<float, float>* line_extremes;

  Matmul(const Problem& p, Arena& arena, Index threads) : p(p) {
    input = INT8 ? arena.take<Word>(pixels * words) : (Word*)p.input;
    blanks = arena.take<Word>(p.batch * side * words), ranges = arena.take<Range>(INT8 * (side == 1 ? pixels : p.batch));
    line_extremes = arena.take<std::pair<float, float>>(p.batch * p.height);
    rotated_rows = arena.take<float>(INT8 * threads * p.channels);
    laid_out = arena.take<Word>(!INT8 * threads * MAX_STEPS * PANEL);
    partial_sums = arena.take<Words>(threads * MAX_ROWS * PANEL / LANES);
  }

  template <class T>
  void quantize_token(Index row, const T* values) {
    auto [low, high] = extremes(values, p.channels);
    ranges[row] = {std::max(-low, high) / 127, 128};
    quantize(values, p.channels, ranges[row], (uint8_t*)(input + row * words));
  }

  // Quantizes each token with its own scale. It is rotated first under the same condition as the weights were.
  void quantize_by_token() {
    float* rotated_row = rotated_rows + omp_get_thread_num() * p.channels;
#pragma omp for
    for (Index row = 0; row < pixels; row++) {
      if (p.channels % ROTATION_SIZE) quantize_token(row, p.input + row * p.channels);
      else rotate_channels(p.input + row * p.channels, p.channels, rotated_row), quantize_token(row, rotated_row);
    }
  }

  // Quantizes each image with its own scale and zero point, since a SiLU's range is uneven.
  void quantize_by_image() {
#pragma omp for
    for (Index line = 0; line < p.batch * p.height; line++)
      line_extremes[line] = extremes(p.input + line * p.width * p.channels, p.width * p.channels);
#pragma omp for
    for (Index image = 0; image < p.batch; image++) {
      float low = 0, high = 0;
      for (Index y = 0; y < p.height; y++) {
        auto [own_low, own_high] = line_extremes[image * p.height + y];
        low = std::isnan(own_low) ? NAN : std::min(low, own_low), high = std::max(high, own_high);
      }
      const float step = (high - low) / 253;
      ranges[image] = {step, std::isfinite(step) ? (int32_t)std::nearbyint(-low / step) + 1 : 0};
      std::memset(blanks + image * side * words, ranges[image].zero, 4 * side * words);
    }
#pragma omp for
    for (Index pixel = 0; pixel < pixels; pixel++)
      quantize(p.input + pixel * p.channels, p.channels, ranges[pixel / (p.height * p.width)],
               (uint8_t*)(input + pixel * words));
  }

  // Loads one vector of an output channel's weights at one tap, which is one position in the kernel.
  template <class T>
  INLINE Words weight_words(const T* from, Index tap, Index phase, Mask mask) const {
    auto at = [&](Index own) { return PER_WORD > 1 ? load_words(from + own * p.weights.tap_step, mask) : (Words)load(from + own * p.weights.tap_step, mask); };
    if (!p.doubles) return at(tap);
    Floats parts[PER_WORD] = {};
    for (Index y = 0; y < 3; y++)
      for (Index x = 0; x < 3; x++)
        if ((y + 1 - phase / 2) / 2 == tap / 2 && (x + 1 - phase % 2) / 2 == tap % 2) {
          const Words own = at(3 * y + x);
          EACH_PART parts[part] += part_of(own, part);
        }
    return packed(parts);
  }

  // Copies `count` words of the weights of `columns` output channels into a panel.
  template <class T>
  __attribute__((flatten)) void pack_panel(const T* weight, Index output, Index columns, Index phase, Index tap, Index word,
                                        Index count, Word* to) const {
    constexpr Index LINE = 64 / sizeof(T);
    const T* from = weight + output * p.weights.output_step + PER_WORD * word * p.weights.channel_step;
    if (p.weights.channel_step != 1) {
      from += tap * p.weights.tap_step;
      for (Index i = 0; i < count; i++, from += PER_WORD * p.weights.channel_step)
        for (Index c = 0; c < round_up(columns, 16); c += LANES) {
          __builtin_prefetch(from + (16 + c / 16 % PER_WORD) * p.weights.channel_step + c / LINE * LINE);
          const Mask mask = first(columns - c);
          store_words(to + place_in_panel(MAX_STEPS, i, c),
                      packed_from([&](int part) { return load(from + part * p.weights.channel_step + c, mask); }));
        }
      return;
    }
    for (Index c = 0; c < round_up(columns, 16); c += LANES)
      for (Index start = 0; start < count; start += LANES) {
        Words square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
          const T* own = from + (c + i) * p.weights.output_step + PER_WORD * start;
          __builtin_prefetch(own + tap * p.weights.tap_step + 4 * LINE);
          square[i] = weight_words(own, tap, phase, c + i < columns ? first(count - start) : 0);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++)
          if (start + i < count) store_words(to + place_in_panel(MAX_STEPS, start + i, c), square[i]);
      }
  }

  // Calls `visit` for the steps of the sum from `start` to `stop`, in runs of `taps` taps. A step is one word.
  template <class Visit>
  INLINE void by_taps(Index taps, Index start, Index stop, Visit visit) const {
    const Index span = taps * words;
    for (Index tap = start / span * taps, word = start % span, count; start < stop; start += count, tap += taps, word = 0)
      visit(tap, word, count = std::min(span - word, stop - start), start);
  }

  struct Place {
    Index image, y, x;
  };

  // Multiplies the rows from `top` to `bottom` by a panel, for the steps from `start` to `stop`.
  template <int COLUMNS>
  void multiply(Index top, Index bottom, Index output, Index phase, Index start, Index stop, const Word* panel,
                Words* partial, Prefetcher prefetcher) const {
    constexpr int N = COLUMNS / LANES;
    const Index reach_up = p.doubles ? 1 - phase / 2 : side / 2, reach_left = p.doubles ? 1 - phase % 2 : side / 2;
    Place next = {top / width / height, top / width % height, top % width}, places[ROWS];
    for (Index row = top; row < bottom; row += ROWS) {
      for (int r = 0; r < ROWS; r++) {  // Beyond the end, the last row is computed again.
        places[r] = next;
        if (row + r + 1 < bottom && ++next.x == width && (next.x = 0, ++next.y == height)) next.y = 0, next.image++;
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
          from[r] = word + (is_inside ? input + ((places[r].image * p.height + y) * p.width + x) * words
                                      : blanks + places[r].image * side * words);
        }
        accumulate<INT8, COLUMNS>(sums, step == 0, from, panel + (step - start) * STRIP, MAX_STEPS, count,
                                  ROWS * p.stride * words, prefetcher);
      });
      if (stop == steps) finish<N>(sums, places, row, std::min<Index>(ROWS, bottom - row), output, phase);
    }
  }

  // Applies any int8 scales to the finished sums, adds the bias, and stores them.
  template <int N>
  INLINE void finish(const Words* sums, const Place* places, Index row, Index count, Index output, Index phase) const {
    Value* to[ROWS];
    for (Index r = 0; r < count; r++) {
      auto [image, y, x] = places[r];
      Index pixel = p.doubles ? ((image * height + y) * 2 + phase / 2) * 2 * width + 2 * x + phase % 2 : row + r;
      to[r] = p.output + pixel * p.outputs + output;
      UNROLLED for (int v = 0; v < N; v += 16 * PER_WORD / LANES)
        __builtin_prefetch(to[r] + ROWS * p.outputs * (1 + p.doubles) + LANES * v, 1);
    }
    UNROLLED for (int v = 0; v < N; v++) {
      const Index own = output + LANES * v;
      const Mask mask = first(p.outputs - own);
      const Floats bias = p.bias ? load(p.bias + own, mask) : all(0);
      for (Index r = 0; r < count; r++) {
        Floats values = (Floats)sums[r * N + v];
        if constexpr (INT8) {
          const Range range = ranges[side == 1 ? row + r : places[r].image];
          const Integers total = (Integers)values - (Integers)load_words(p.weight_sums + own, mask) * range.zero;
          values = __builtin_convertvector(total, Floats) * load(p.scales + own, mask) * range.step;
        }
        store(to[r] + LANES * v, values + (p.adds ? load(to[r] + LANES * v, mask) : bias), mask);
      }
    }
  }

  // Returns the prefetcher for the weights of a later panel.
  Prefetcher weights_of(Index output, Index start, Index count) const {
    if (!(count = std::min(count, steps - start))) return {};
    if (INT8) return {(char*)((Word*)p.weights.data + output * steps + start * PANEL), 1, 4 * count * PANEL};
    const Index size = p.weights.stored == Weights::AS_VALUES ? sizeof(Value) : 2;
    const char* from = (char*)p.weights.data + size * (output * p.weights.output_step + PER_WORD * start * p.weights.channel_step);
    if (p.weights.channel_step == 1) return {from, PANEL * !p.doubles, size * PER_WORD * count, size * p.weights.output_step};
    return {from, PER_WORD * count * (side == 1), size * PANEL, size * p.weights.channel_step};
  }

  void run_panel(Index top, Index bottom, Index output, Index phase, Index next_output) const {
    constexpr decltype(&Matmul::multiply<16>) variants[] = {&Matmul::multiply<16>, &Matmul::multiply<32>,
                                                         &Matmul::multiply<48>, &Matmul::multiply<64>};
    const Index columns = std::min<Index>(PANEL, p.outputs - output), thread = omp_get_thread_num();
    for (Index start = 0; start < steps; start += steps_at_once) {
      const Index stop = std::min(steps, start + steps_at_once);
      Word* panel = INT8 ? (Word*)p.weights.data + output * steps + start * PANEL : laid_out + thread * MAX_STEPS * PANEL;
      if (!INT8)
        by_taps(1, start, stop, [&](Index tap, Index word, Index count, Index step) {
          p.weights.with_type([&](auto* weight) {
            pack_panel(weight, output, columns, phase, tap, word, count, panel + (step - start) * STRIP);
          });
        });
      (this->*variants[(columns - 1) / 16])(top, bottom, output, phase, start, stop, panel,
                                        partial_sums + thread * MAX_ROWS * PANEL / LANES,
                                        weights_of(stop < steps ? output : next_output, stop % steps, steps_at_once));
    }
  }

  void run(Index threads) {
    const Index per_block = phases * round_up(p.outputs, PANEL) / PANEL;
    Index blocks = (rows - 1) / MAX_ROWS + 1;
    while (blocks * per_block < 8 * threads && rows / (blocks + 1) >= MIN_ROWS) blocks++;
    const Index block = round_up((rows - 1) / blocks + 1, ROWS);
    prefer_huge_pages(p.output, rows * phases * p.outputs);
    if (!INT8) std::fill_n(blanks, p.batch * side * words, 0);
    auto output_of = [&](Index task) { return task % per_block / phases * PANEL; };
    std::atomic<Index> taken = 0;
#pragma omp parallel num_threads(threads)
    {
      if constexpr (INT8) side == 1 ? quantize_by_token() : quantize_by_image();
      for (Index task = omp_get_thread_num(), next; task < round_up(rows, block) / block * per_block; task = next) {
        const Index top = task / per_block * block;
        next = omp_get_num_threads() + taken++;
        run_panel(top, std::min(rows, top + block), output_of(task), task % phases, output_of(next));
      }
    }
  }
};

}  // namespace matmul
