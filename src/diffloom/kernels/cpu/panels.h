// The innermost product: six rows of inputs times a panel of weights, [words, 64 output channels].
#pragma once
#include <type_traits>

#include "vectors.h"

namespace panels {

constexpr int PANEL = 64, ROWS = 6;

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

using Integers = int32_t __attribute__((vector_size(64)));

INLINE void add_product(Floats& sums, Words inputs, Words weights) { sums = dot(sums, inputs, weights); }
INLINE void add_product(Integers& sums, Words inputs, Words weights) {
  sums = (Integers)_mm512_dpbusd_epi32((Words)sums, inputs, weights);
}

// `kept` is [ROWS, N] vectors. The rows that come next lie `ahead` words on.
// Inlined, or with another type than the instruction's own, GCC would keep the sums in memory.
template <bool INT8, int N>
__attribute__((noinline)) void accumulate(Words* kept, bool is_first, const Word* const* rows,
                                          const Word* panel, Index count, Index ahead, Lookahead& coming) {
  using Sum = std::conditional_t<INT8, Integers, decltype(+Floats())>;
  Sum sums[ROWS][N];
  const Word* from[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    from[r] = rows[r];
    UNROLLED for (int v = 0; v < N; v++) sums[r][v] = (Sum)_mm512_maskz_load_epi32(is_first ? 0 : 0xffff, kept + r * N + v);
  }
  for (Index start = 0; start < count; start += 16) {
    coming.advance();
    UNROLLED for (int r = 0; r < ROWS; r++) __builtin_prefetch(from[r] + start + ahead, 0, 2);
    for (Index i = start, stop = std::min(count, start + 16); i < stop; i++, panel += PANEL) {
      Words lanes[N];
      UNROLLED for (int v = 0; v < N; v++) lanes[v] = _mm512_loadu_si512(panel + 16 * v);
      UNROLLED for (int r = 0; r < ROWS; r++) {
        Words factor = _mm512_set1_epi32(from[r][i]);
        UNROLLED for (int v = 0; v < N; v++)
          add_product(sums[r][v], factor, lanes[v]);
      }
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < N; v++)
    _mm512_store_si512(kept + r * N + v, (Words)sums[r][v]);
}

}  // namespace panels
