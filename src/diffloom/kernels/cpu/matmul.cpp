// The entry point for linear layers and convolutions that use neither Strassen's nor Winograd's method.
#include "matmul.h"

namespace matmul {

template <bool INT8>
Index run(const Problem& p, char* scratch, Index threads) {
  Arena arena{scratch};
  Matmul<INT8> work(p, arena, threads);
  if (scratch) work.run(threads);
  return arena.used;
}

}  // namespace matmul

extern "C" Index multiply(const matmul::Problem& p, char* scratch, Index threads) {
#ifdef __AVX512VNNI__
  if (p.scales) return matmul::run<true>(p, scratch, threads);
#endif
  return matmul::run<false>(p, scratch, threads);
}
