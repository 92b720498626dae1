// The code that the fp32 and bf16 Winograd convolutions share (Lavin and Gray 2016).
#pragma once
#include "panels.h"

namespace winograd {

using namespace panels;

// The kernel is 3×3, stride and padding are 1, and images are channels-last. The height and width are the output's.
struct Problem {
  Index batch, height, width, channels, outputs;
  const Value *input, *bias;  // The bias may be null.
  Value* output;
  Weights weights;
  Index doubles;  // Whether the input is first upsampled by repeating each pixel 2×2.

  // Returns the index of a pixel, or -1 outside the image.
  Index pixel(Index image, uint64_t y, uint64_t x, int shift = 0) const {
    const bool is_inside = y < (uint64_t)height && x < (uint64_t)width;
    return is_inside ? (image * (height >> shift) + (y >> shift)) * (width >> shift) + (x >> shift) : -1;
  }
};

// Applies a 1-D transform to the rows and then to the columns of a square tile.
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
