// The innermost product: six rows of inputs times a panel of weights for 64 output channels.
#pragma once
#include "vectors.h"

namespace panels {

// A panel is [strips, words, STRIP], and a strip's sums fill the registers.
constexpr int PANEL = 64, ROWS = 6, STRIP = REGISTERS == 32 ? 64 : 16;

INLINE Index place_in_panel(Index words, Index word, Index column) {
  return (column / STRIP * words + word) * STRIP + column % STRIP;
}

// Fetches the next weights from memory a few lines at a time, while the present ones are multiplied.
struct Lookahead {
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

// `kept` has N vectors for each row, KEPT_STEP apart. The rows that come next lie `ahead` words on.
// Inlined, or with another type than the instruction's own, GCC would keep the sums in memory.
template <bool INT8, int N, int KEPT_STEP>
__attribute__((noinline)) void accumulate_strip(Words* kept, bool is_first, const Word* const* rows, const Word* strip,
                                                Index count, Index ahead, Lookahead& coming) {
  using Sum = std::conditional_t<INT8, Integers, decltype(+Floats())>;
  Sum sums[ROWS][N];
  const Word* from[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    from[r] = rows[r];
    UNROLLED for (int v = 0; v < N; v++) sums[r][v] = (Sum)load_words(kept + r * KEPT_STEP + v, is_first ? 0 : WHOLE);
  }
  for (Index start = 0; start < count; start += 16) {
    if (ahead) {
      coming.advance();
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

// `kept` is [ROWS, COLUMNS], and the panel has room for `words` in each strip.
template <bool INT8, int COLUMNS>
INLINE void accumulate(Words* kept, bool is_first, const Word* const* rows, const Word* panel, Index words, Index count,
                       Index ahead, Lookahead& coming) {
  for (int column = 0; column < COLUMNS; column += STRIP)
    accumulate_strip<INT8, std::min(COLUMNS, STRIP) / LANES, COLUMNS / LANES>(
        kept + column / LANES, is_first, rows, panel + column * words, count, column ? 0 : ahead, coming);
}

}  // namespace panels
