// What both forms of Winograd's convolution share (Lavin and Gray 2016).
#pragma once
#include "panels.h"

namespace winograd {

using namespace panels;

// The kernel is 3×3, stride and padding are 1, and pictures have their channels last. The sides are the output's.
struct Problem {
  Index batch, height, width, channels, outputs;
  const Value *input, *bias;  // The bias may be null.
  Value* output;
  Weights weights;
  Index doubles;  // Whether each pixel of the input is first repeated 2×2.

  // The index of a pixel, or -1 outside the picture.
  Index pixel(Index picture, uint64_t y, uint64_t x, int shift = 0) const {
    const bool is_inside = y < (uint64_t)height && x < (uint64_t)width;
    return is_inside ? (picture * (height >> shift) + (y >> shift)) * (width >> shift) + (x >> shift) : -1;
  }
};

// Applies a transform along both sides of a square.
template <int TO, int FROM, void transform(Floats (&)[TO], const Floats (&)[FROM]), class Read>
INLINE void both_ways(Floats (&to)[TO][TO], Read read) {
  Floats rows[FROM][TO], line[FROM];
  UNROLLED for (int y = 0; y < FROM; y++) {
    UNROLLED for (int x = 0; x < FROM; x++) line[x] = read(y * FROM + x);
    transform(rows[y], line);
  }
  UNROLLED for (int x = 0; x < TO; x++) {
    Floats column[TO];
    UNROLLED for (int y = 0; y < FROM; y++) line[y] = rows[y][x];
    transform(column, line);
    UNROLLED for (int y = 0; y < TO; y++) to[y][x] = column[y];
  }
}

}  // namespace winograd
