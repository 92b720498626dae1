// ReLU linear attention in fp32, for heads of width 32. Keys and values add up to a state, which queries then read.
#include "vectors.h"

namespace linear_attention {

constexpr int WIDTH = 32, TOKENS = 32;
constexpr float EPS = 1e-15f;

constexpr int VECTORS = WIDTH / LANES, AT_ONCE = REGISTERS / 2 / VECTORS;  // That many rows fill half of the registers.
using Unaligned = float __attribute__((vector_size(4 * LANES), aligned(4)));  // torch's states may be unaligned.

struct Row {
  Unaligned parts[VECTORS];

  template <class Part>
  static INLINE Row of(Part part) {
    Row row;
    UNROLLED for (int v = 0; v < VECTORS; v++) row.parts[v] = part(v);
    return row;
  }
  static INLINE Row at(const Value* from) { return of([&](int v) { return load(from + LANES * v); }); }
  INLINE void put(Value* to) const { UNROLLED for (int v = 0; v < VECTORS; v++) store(to + LANES * v, parts[v]); }
  INLINE float operator[](int i) const { return ((const float*)this)[i]; }
  INLINE Row operator*(float factor) const { return of([&](int v) { return parts[v] * factor; }); }
  INLINE Row operator+(const Row& other) const { return of([&](int v) { return parts[v] + other.parts[v]; }); }
  INLINE Row relu() const { return of([&](int v) { return larger(all(0), parts[v]); }); }
  INLINE Row where_positive(const Row& other) const { return of([&](int v) { return other.parts[v] > 0 ? parts[v] : 0; }); }
  INLINE float dot(const Row& other) const {
    Floats total = all(0);
    UNROLLED for (int v = 0; v < VECTORS; v++) total += parts[v] * other.parts[v];
    return sum(total);
  }
};

struct State {
  Row values[WIDTH];  // One row for each channel of the keys.
  Row keys;

  INLINE Row mix(const Row& weights) const {
    Row sums[AT_ONCE] = {};
    UNROLLED for (int i = 0; i < WIDTH; i++) sums[i % AT_ONCE] = sums[i % AT_ONCE] + values[i] * weights[i];
    UNROLLED for (int i = 1; i < AT_ONCE; i++) sums[0] = sums[0] + sums[i];
    return sums[0];
  }

  void add(const Row* left, const Row* right, Index count) {
    for (int start = 0; start < WIDTH; start += AT_ONCE) {
      Row sums[AT_ONCE] = {};
      for (Index t = 0; t < count; t++)
        UNROLLED for (int i = 0; i < AT_ONCE; i++) sums[i] = sums[i] + right[t] * left[t][start + i];
      UNROLLED for (int i = 0; i < AT_ONCE; i++) values[start + i] = values[start + i] + sums[i];
    }
  }

  State transposed() const {
    State result = *this;
    for (int i = 0; i < WIDTH; i++)
      for (int j = 0; j < WIDTH; j++) ((float*)&result.values[i])[j] = values[j][i];
    return result;
  }
};

// Tokens are contiguous [batch, tokens, heads, WIDTH], and states [batch, heads, WIDTH + 1, WIDTH].
struct Problem {
  Index batch, tokens, heads;
  const Value *first, *second;
  const State* state;
  State* state_result;
  Value *first_result, *second_result;

  Index at(Index head, Index token) const { return ((head / heads * tokens + token) * heads + head % heads) * WIDTH; }
};

// Sums the keys (first) and values (second) into the state.
void summarise(const Problem& p, Index head) {
  State state = {};
  Row keys[TOKENS], values[TOKENS];
  for (Index start = 0; start < p.tokens; start += TOKENS) {
    const Index count = std::min<Index>(TOKENS, p.tokens - start);
    for (Index t = 0; t < count; t++) {
      keys[t] = Row::at(p.first + p.at(head, start + t)).relu(), values[t] = Row::at(p.second + p.at(head, start + t));
      state.keys = state.keys + keys[t];
    }
    state.add(keys, values, count);
  }
  p.state_result[head] = state;
}

// Computes the gradients of the keys (first) and values (second) from the state's gradient.
void summarise_backward(const Problem& p, Index head) {
  const State &gradient = p.state[head], transposed = gradient.transposed();
  for (Index token = 0; token < p.tokens; token++) {
    const Index at = p.at(head, token);
    const Row key = Row::at(p.first + at).relu();
    (transposed.mix(Row::at(p.second + at)) + gradient.keys).where_positive(key).put(p.first_result + at);
    gradient.mix(key).put(p.second_result + at);
  }
}

// Computes the output from the queries (first) and the state.
void read(const Problem& p, Index head) {
  for (Index token = 0; token < p.tokens; token++) {
    const Row query = Row::at(p.first + p.at(head, token)).relu();
    (p.state[head].mix(query) * (1 / (query.dot(p.state[head].keys) + EPS))).put(p.first_result + p.at(head, token));
  }
}

// Computes the gradients of the queries (first) and the state from the output's gradient (second).
void read_backward(const Problem& p, Index head) {
  const State &state = p.state[head], transposed = state.transposed();
  State gradient = {};
  Row queries[TOKENS], scaled[TOKENS];
  for (Index start = 0; start < p.tokens; start += TOKENS) {
    const Index count = std::min<Index>(TOKENS, p.tokens - start);
    for (Index t = 0; t < count; t++) {
      const Index at = p.at(head, start + t);
      const Row& query = queries[t] = Row::at(p.first + at).relu();
      const float inverse = 1 / (query.dot(state.keys) + EPS);
      const Row through_values = transposed.mix(scaled[t] = Row::at(p.second + at) * inverse);
      const float of_divisor = -through_values.dot(query) * inverse;
      (through_values + state.keys * of_divisor).where_positive(query).put(p.first_result + at);
      gradient.keys = gradient.keys + query * of_divisor;
    }
    gradient.add(queries, scaled, count);
  }
  p.state_result[head] = gradient;
}

}  // namespace linear_attention

#define FOR_EACH_HEAD(work)                                                                            \
  extern "C" Index work##_state(const linear_attention::Problem& p, char* scratch, Index threads) {    \
    if (!scratch) return 0;                                                                            \
    _Pragma("omp parallel for num_threads(threads)") for (Index head = 0; head < p.batch * p.heads; head++) \
        linear_attention::work(p, head);                                                               \
    return 0;                                                                                          \
  }

FOR_EACH_HEAD(summarise)
FOR_EACH_HEAD(summarise_backward)
FOR_EACH_HEAD(read)
FOR_EACH_HEAD(read_backward)
