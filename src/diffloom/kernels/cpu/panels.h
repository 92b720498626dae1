// The inner loop of every matmul: six input rows times a panel, which holds the weights of 64 output channels.
#pragma once
#include "vectors.h"

namespace panels {

// A panel has the shape [strips, words, STRIP]. A strip has as many output channels as the registers can hold sums for.
constexpr int PANEL = 64, ROWS = 6, STRIP = REGISTERS == 32 ? 64 : 16;

INLINE Index place_in_panel(Index words, Index word, Index column) {
  return (column / STRIP * words + word) * STRIP + column % STRIP;
}

// Prefetches the next weights a few cache lines at a time, while the current ones are multiplied.
struct Prefetcher {
  const char* run = nullptr;
  Index runs = 0, run_bytes = 0, run_step = 0, at_once = 128, done = 0;

  INLINE void advance() {
    if (runs <= 0) return;
    for (Index line = 0; line < at_once; line += 64) __builtin_prefetch(run + done + line, 0, 2);
    if ((done += at_once) >= run_bytes) done = 0, run += run_step, runs--;
  }
};

INLINE void add_product(Floats& sums, Words inputs, Words weights) { sums = dot(sums, inputs, weights); }

using Integers = int32_t __attribute__((vector_size(4 * LANES)));
#ifdef __AVX512VNNI__
INLINE void add_product(Integers& sums, Words inputs, Words weights) {
  sums = (Integers)_mm512_dpbusd_epi32((Words)sums, inputs, weights);
}
#endif

// Adds the product of ROWS input rows and one strip to `kept`, which has N vectors for each row, KEPT_STEP apart.
// The next input rows, which are prefetched, lie `ahead` words further on.
// If this were inlined, or the sums had another type than the instruction's own, GCC would keep them in memory.
template <bool INT8, int N, int KEPT_STEP>
__attribute__((noinline)) void accumulate_strip(Words* kept, bool is_first, const Word* const* rows, const Word* strip,
                                                Index count, Index ahead, Prefetcher& prefetcher) {
  using Sum = std::conditional_t<INT8, Integers, decltype(+Floats())>;
  Sum sums[ROWS][N];
  const Word* from[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    from[r] = rows[r];
    UNROLLED for (int v = 0; v < N; v++) sums[r][v] = (Sum)load_words(kept + r * KEPT_STEP + v, is_first ? 0 : WHOLE);
  }
  for (Index start = 0; start < count; start += 16) {
    if (ahead) {
      prefetcher.advance();
      UNROLLED for (int r = 0; r < ROWS; r++) __builtin_prefetch(from[r] + start + ahead, 0, 2);
    }
    for (Index i = start, stop = std::min(count, start + 16); i < stop; i++, strip += STRIP) {
      Words lanes[N];
      UNROLLED for (int v = 0; v < N; v++) lanes[v] = load_words(strip + LANES * v);
      UNROLLED for (int r = 0; r < ROWS; r++) {
        Words factor = broadcast(from[r] + i);
        UNROLLED for (int v = 0; v < N; v++) add_product(sums[r][v], factor, lanes[v]);
      }
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < N; v++)
    store_words(kept + r * KEPT_STEP + v, (Words)sums[r][v]);
}

// Adds the product of ROWS input rows and a panel to `kept`, which is [ROWS, COLUMNS]. Each strip has room for `words`.
template <bool INT8, int COLUMNS>
INLINE void accumulate(Words* kept, bool is_first, const Word* const* rows, const Word* panel, Index words, Index count,
                       Index ahead, Prefetcher& prefetcher) {
  for (int column = 0; column < COLUMNS; column += STRIP)
    accumulate_strip<INT8, std::min(COLUMNS, STRIP) / LANES, COLUMNS / LANES>(
        kept + column / LANES, is_first, rows, panel + column * words, count, column ? 0 : ahead, prefetcher);
}

}  // namespace panels
