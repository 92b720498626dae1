// Wide linear layers in fp32 with 7 block products instead of 8 (Strassen 1969), fused as in Huang et al. 2016.
// The matrices are halved into the even and odd rows, the first and last channels, and two adjacent panels.
// There is no bf16 version, since rounding a sum of two tokens would let a large one spoil its neighbour.
#ifndef __AVX512BF16__
#include "matmul.h"

namespace strassen {

using namespace panels;
using matmul::Problem;

constexpr Index CHANNELS_AT_ONCE = std::min<Index>(576, matmul::MAX_STEPS), MAX_PAIRS = 384;
constexpr Index MIN_PAIRS = 96, SUMS = 5, NONE = -1;

// One quarter of a matrix, optionally plus or minus another. Quarters are numbered row by row.
struct Term {
  int first, second = NONE;
  float sign = 1;
};

// The inputs and weights of each product, and where it is added. Those whose inputs are a sum come first.
constexpr struct {
  Term inputs, weights, outputs;
} PRODUCTS[7] = {
    {{0, 3}, {0, 3}, {0, 3}}, {{2, 3}, {0}, {2, 3, -1}},    {{0, 1}, {3}, {1, 0, -1}}, {{2, 0, -1}, {0, 1}, {3}},
    {{1, 3, -1}, {2, 3}, {0}}, {{0}, {1, 3, -1}, {1, 3}}, {{3}, {2, 0, -1}, {0, 2}},
};

INLINE void combine(float* to, const float* first, const float* second, float sign, Index count) {
  for (Index i = 0; i < count; i += LANES) store(to + i, load(first + i) + sign * load(second + i));
}

struct Matmul {
  const Problem& p;
  const matmul::Matmul<false> plain;  // It packs the weights, and computes any outputs left over after the panel pairs.
  const Index half = p.channels / 2, all_pairs = p.width / 2;
  const Index block = round_up((all_pairs - 1) / ((all_pairs - 1) / MAX_PAIRS + 1) + 1, ROWS);
  const Index piece = round_up((half - 1) / ((half - 1) / CHANNELS_AT_ONCE + 1) + 1, 16);
  float *sums, *weights, *totals;  // [pieces, SUMS, block, piece], and for each thread five panels and [4, block, PANEL].

  Matmul(const Problem& p, Arena& arena, Index threads) : p(p), plain(p, arena, threads) {
    sums = arena.take<float>(round_up(half, piece) * SUMS * block);
    weights = arena.take<float>(threads * 5 * matmul::MAX_STEPS * PANEL);
    totals = arena.take<float>(threads * 4 * block * PANEL);
  }

  const float* input(int quarter, Index pair, Index start) const { return p.input + (4 * pair + quarter) * half + start; }
  float* sum_of(int product, Index place, Index start) const { return sums + (start * SUMS + product * piece) * block + place * piece; }

  void add_inputs(Index pair, Index place) const {
    for (Index start = 0; start < half; start += piece)
      for (int product = 0; product < SUMS; product++) {
        const Term term = PRODUCTS[product].inputs;
        combine(sum_of(product, place, start), input(term.first, pair, start), input(term.second, pair, start), term.sign,
                std::min(piece, half - start));
      }
  }

  // Computes two panels of outputs for the row pairs from `top` to `bottom`, within the block that begins at `origin`.
  void run_panels(Index origin, Index top, Index bottom, Index output, Index next_output) const {
    constexpr Index STEPS = matmul::MAX_STEPS, SIZE = STEPS * PANEL;
    float *panels = weights + omp_get_thread_num() * 5 * SIZE, *own = totals + omp_get_thread_num() * 4 * block * PANEL;
    const Index span = round_up(bottom - top, ROWS) * PANEL;
    std::fill_n(own, 4 * span, 0.0f);
    for (Index start = 0; start < half; start += piece) {
      const Index count = std::min(piece, half - start);
      const bool is_last = start + piece >= half;
      for (int quarter = 0; quarter < 4; quarter++)
        p.weights.with_type([&](auto* weight) {
          plain.pack_panel(weight, output + quarter % 2 * PANEL, PANEL, 0, 0, quarter / 2 * half + start, count,
                        (Word*)panels + quarter * SIZE);
        });
      for (int product = 0; product < 7; product++) {
        const auto [inputs, factors, outputs] = PRODUCTS[product];
        const float* panel = panels + (factors.second == NONE ? factors.first : 4) * SIZE;
        for (Index at = 0; factors.second != NONE && at < SIZE; at += STEPS * STRIP)
          combine(panels + 4 * SIZE + at, panels + factors.first * SIZE + at, panels + factors.second * SIZE + at,
                  factors.sign, count * STRIP);
        const int fetched = product - 3;  // The last four products each fetch a quarter of the next weights.
        Prefetcher prefetcher = plain.weights_of((is_last ? next_output : output) + (fetched & 1) * PANEL,
                                            fetched / 2 * half + (is_last ? 0 : start + piece), fetched < 0 ? 0 : piece);
        for (Index pair = top; pair < bottom; pair += ROWS) {
          const Word* from[ROWS];
          for (Index r = 0; r < ROWS; r++) {
            const Index at = std::min(pair + r, bottom - 1);
            from[r] = (const Word*)(product < SUMS ? sum_of(product, at - origin, start) : input(inputs.first, at, start));
          }
          alignas(64) float result[ROWS * PANEL];
          float* to = own + outputs.first * span + (pair - top) * PANEL;
          const bool goes_twice = outputs.second != NONE;
          accumulate<false, PANEL>((Words*)(goes_twice ? result : to), goes_twice, from, (const Word*)panel, STEPS, count,
                                   ROWS * (product < SUMS ? piece : 4 * half), prefetcher);
          if (!goes_twice) continue;
          float* other = to + (outputs.second - outputs.first) * span;
          combine(to, to, result, 1, ROWS * PANEL), combine(other, other, result, outputs.sign, ROWS * PANEL);
        }
      }
    }
    for (Index pair = top; pair < bottom; pair++)
      for (int quarter = 0; quarter < 4; quarter++)
        for (Index lane = 0; lane < PANEL; lane += LANES) {
          const Index column = output + quarter % 2 * PANEL + lane;
          float* to = p.output + (2 * pair + quarter / 2) * p.outputs + column;
          __builtin_prefetch(to + 8 * p.outputs, 1);
          store(to, load(own + quarter * span + (pair - top) * PANEL + lane) + (p.bias ? load(p.bias + column) : all(0)));
        }
  }

  void run(Index threads) const {
    const Index panels = (p.outputs - 1) / (2 * PANEL) + 1, whole = panels / threads * threads;
    prefer_huge_pages(p.output, p.width * p.outputs);
#pragma omp parallel num_threads(threads)
    for (Index origin = 0; origin < all_pairs; origin += block) {
      // Panels that are left over after each thread has had an equal number are split between threads by rows.
      const Index pairs = std::min(block, all_pairs - origin), shares = std::clamp<Index>(pairs / MIN_PAIRS, 1, threads);
#pragma omp for
      for (Index place = 0; place < pairs; place++) add_inputs(origin + place, place);
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < whole + (panels - whole) * shares; task++) {
        const Index parts = task < whole ? 1 : shares, part = task < whole ? 0 : (task - whole) % shares;
        const Index top = origin + pairs * part / parts, bottom = origin + pairs * (part + 1) / parts;
        Index output = 2 * PANEL * (task < whole ? task : whole + (task - whole) / shares);
        if (output + 2 * PANEL <= p.outputs)
          run_panels(origin, top, bottom, output, output + 2 * PANEL * threads);
        else
          for (; output < p.outputs; output += PANEL) plain.run_panel(2 * top, 2 * bottom, output, 0, output + PANEL);
      }
    }
  }
};

}  // namespace strassen

// Requires an even number of rows, a multiple of 32 channels, and `adds` to be false.
extern "C" Index multiply_by_strassen(const matmul::Problem& p, char* scratch, Index threads) {
  Arena arena{scratch};
  const strassen::Matmul work(p, arena, threads);
  if (scratch) work.run(threads);
  return arena.used;
}
#endif
