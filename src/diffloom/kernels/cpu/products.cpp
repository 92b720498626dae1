// Linear layers and convolutions, computed directly.
#include "products.h"

namespace products {

template <bool INT8>
Index run(const Problem& p, char* scratch, Index threads) {
  Arena arena{scratch};
  Product<INT8> product(p, arena, threads);
  if (scratch) product.run(threads);
  return arena.used;
}

}  // namespace products

extern "C" Index multiply(const products::Problem& p, char* scratch, Index threads) {
#ifdef __AVX512VNNI__
  if (p.scales) return products::run<true>(p, scratch, threads);
#endif
  return products::run<false>(p, scratch, threads);
}
