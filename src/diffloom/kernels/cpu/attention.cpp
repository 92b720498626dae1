// Softmax attention with fp32 scores, in blocks that stay in the cache (Dao 2023, FlashAttention-2).
// Each lane is a query, so the softmax needs no sum across lanes, and a head's width needs no padding.
#include "vectors.h"

namespace attention {

constexpr int VECTORS = REGISTERS == 32 ? 4 : 3, QUERIES = VECTORS * LANES, KEYS = 64, ROWS = 4;

struct Operand {
  Value* data;
  Index batch_step, token_step, head_step;
};

struct Problem {
  Index batch, heads, queries, keys, width;
  const float* bias;  // The additive mask, as [batch, keys], or null.
  float* log_sums;    // The log2 of each softmax's sum, as [batch, heads, queries rounded up to blocks].
  Operand query, key, value, output, output_gradient, query_gradient, key_gradient, value_gradient;

  Value* at(const Operand& of, Index head, Index token) const {
    return of.data + head / heads * of.batch_step + head % heads * of.head_step + token * of.token_step;
  }
  float scale() const { return 1 / std::sqrt((float)width); }
};

// Computes sums[row][lane] += left[row, step] · right[step][lane], where each step is one word.
template <int N>
INLINE void multiply(Floats (&sums)[ROWS][N], const Word* left, Index row_step, Index step_step, const Word* right,
                     Index right_step, Index steps) {
  for (Index step = 0; step < steps; step++, left += step_step, right += right_step) {
    Words lanes[N];
    UNROLLED for (int v = 0; v < N; v++) lanes[v] = load_words(right + LANES * v);
    UNROLLED for (int row = 0; row < ROWS; row++) {
      Words factor = broadcast(left + row * row_step);
      UNROLLED for (int v = 0; v < N; v++) sums[row][v] = dot(sums[row][v], lanes[v], factor);
    }
  }
}

#define EACH_SUM(N) UNROLLED for (int row = 0; row < ROWS; row++) UNROLLED for (int v = 0; v < N; v++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++)

// Copies one head to a contiguous [padded, width] matrix, with zeros after the last token.
void copy_rows(const Value* from, Index step, Index tokens, Index padded, Index width, Word* to) {
  for (Index token = 0; token < padded; token++)
    for (Index word = 0; word < width / PER_WORD; word += LANES) {
      Mask mask = first(width / PER_WORD - word);
      Words words = load_words(from + token * step + PER_WORD * word, token < tokens ? mask : 0);
      store_words(to + token * width / PER_WORD + word, words, mask);
    }
}

// Copies one head to [words of tokens, columns], with zeros beyond the tokens and the width.
void pack_rows(const Value* from, Index step, Index tokens, Index padded, Index width, Index columns, Word* to) {
  for (Index token = 0; token < padded; token += PER_WORD)
    for (Index column = 0; column < columns; column += LANES) {
      auto row = [&](int part) {
        return load(from + (token + part) * step + column, token + part < tokens ? first(width - column) : 0);
      };
      store_words(to + token / PER_WORD * columns + column, packed_from(row), first(columns - column));
    }
}

// Transposes a block of tokens to [words of channels, QUERIES], so that each lane is a token.
void to_lanes(const Value* from, Index step, Index tokens, Index width, Word* to) {
  for (Index token = 0; token < QUERIES; token += LANES)
    for (Index word = 0; word < width / PER_WORD; word += LANES) {
      Words rows[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) rows[i] =
          load_words(from + (token + i) * step + PER_WORD * word, token + i < tokens ? first(width / PER_WORD - word) : 0);
      transpose(rows);
      UNROLLED for (int i = 0; i < LANES; i++)
        if (word + i < width / PER_WORD) store_words(to + (word + i) * QUERIES + token, rows[i]);
    }
}

// Transposes [width, QUERIES] back to rows of tokens, and multiplies each token by its factor.
void from_lanes(const float* from, const Floats* factors, Index tokens, Index width, Value* to, Index step) {
  for (Index token = 0; token < tokens; token += LANES)
    for (Index column = 0; column < width; column += LANES) {
      Words rows[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) rows[i] =
          (Words)(load(from + (column + i) * QUERIES + token, column + i < width ? WHOLE : 0) * factors[token / LANES]);
      transpose(rows);
      UNROLLED for (int i = 0; i < LANES; i++)
        store(to + (token + i) * step + column, (Floats)rows[i], token + i < tokens ? first(width - column) : 0);
    }
}

// Writes each key's initial, unscaled score: its mask value, or minus infinity for padding.
void start_scores(const Problem& p, Index head, float* to) {
  for (Index key = 0; key < round_up(p.keys, ROWS); key++)
    to[key] = key >= p.keys ? -INFINITY : p.bias ? p.bias[head / p.heads * p.keys + key] / p.scale() : 0;
}

// Computes totals[width, QUERIES] = totals · kept + rowsᵀ · weights, over words of keys.
INLINE void mix(float* totals, const Floats* kept, const Word* rows, const Word* weights, Index keys, Index width) {
  for (Index column = 0; column < width; column += ROWS) {
    Floats sums[ROWS][VECTORS];
    EACH_SUM(VECTORS) sums[row][v] = load(totals + (column + row) * QUERIES + LANES * v) * kept[v];
    multiply(sums, rows + column, 1, width, weights, QUERIES, keys / PER_WORD);
    EACH_SUM(VECTORS) store(totals + (column + row) * QUERIES + LANES * v, sums[row][v]);
  }
}

struct Forward {
  const Problem& p;
  Index padded = round_up(p.keys, ROWS), packed_head = -1;
  Word *keys, *values, *queries, *weights;
  float *starts, *scores, *totals;

  Forward(const Problem& p, Arena& arena) : p(p) {
    keys = arena.take<Word>(padded * p.width / PER_WORD), values = arena.take<Word>(padded * p.width / PER_WORD);
    queries = arena.take<Word>(QUERIES * p.width / PER_WORD), starts = arena.take<float>(padded);
    weights = (Word*)(scores = arena.take<float>(QUERIES * KEYS));  // Weights overwrite scores that were read.
    totals = arena.take<float>(QUERIES * p.width);
  }

  void run(Index head, Index query) {
    const Index width = p.width, count = std::min<Index>(QUERIES, p.queries - query);
    if (head != packed_head) {
      copy_rows(p.at(p.key, head, 0), p.key.token_step, p.keys, padded, width, keys);
      pack_rows(p.at(p.value, head, 0), p.value.token_step, p.keys, padded, width, width, values);
      start_scores(p, packed_head = head, starts);
    }
    to_lanes(p.at(p.query, head, query), p.query.token_step, count, width, queries);
    std::fill_n(totals, QUERIES * width, 0.0f);
    const float scale = p.scale() * LOG2_E;
    Floats peak[VECTORS], mass[VECTORS];
    EACH_VECTOR peak[v] = all(-1e30f), mass[v] = all(0);
    for (Index start = 0; start < padded; start += KEYS) {
      const Index block = std::min<Index>(KEYS, padded - start);
      Floats highest[VECTORS], kept[VECTORS];
      EACH_VECTOR highest[v] = peak[v];
      for (Index key = 0; key < block; key += ROWS) {
        Floats sums[ROWS][VECTORS];
        EACH_SUM(VECTORS) sums[row][v] = all(starts[start + key + row]);
        multiply(sums, keys + (start + key) * width / PER_WORD, width / PER_WORD, 1, queries, QUERIES, width / PER_WORD);
        EACH_SUM(VECTORS) {
          highest[v] = larger(highest[v], sums[row][v]);
          store(scores + (key + row) * QUERIES + LANES * v, sums[row][v]);
        }
      }
      EACH_VECTOR kept[v] = power_of_two((peak[v] - highest[v]) * scale), peak[v] = highest[v];
      // power_of_two(0) is not exactly 1, and that error would add up over the blocks.
      EACH_VECTOR kept[v] /= power_of_two(all(0)), mass[v] *= kept[v];
      for (Index key = 0; key < block; key += PER_WORD) EACH_VECTOR {
          Floats parts[PER_WORD];
          EACH_PART parts[part] = power_of_two((load(scores + (key + part) * QUERIES + LANES * v) - peak[v]) * scale);
          mass[v] += PER_WORD > 1 ? parts[0] + parts[PER_WORD - 1] : parts[0];
          store_words(weights + key / PER_WORD * QUERIES + LANES * v, packed(parts));
        }
      mix(totals, kept, values + start / PER_WORD * width, weights, block, width);
    }
    float* log_sums = p.log_sums ? p.log_sums + head * round_up(p.queries, QUERIES) + query : nullptr;
    for (int i = 0; log_sums && i < QUERIES; i++)
      log_sums[i] = peak[i / LANES][i % LANES] * scale + std::log2(std::max(mass[i / LANES][i % LANES], 1e-30f));
    EACH_VECTOR mass[v] = 1.0f / larger(all(1e-30f), mass[v]);  // A query that sees no key gets zeros.
    from_lanes(totals, mass, count, width, p.at(p.output, head, query), p.output.token_step);
  }
};

// The backward pass. One thread computes a whole head, so the order of its sums never varies.
struct Backward {
  const Problem& p;
  Index padded = round_up(p.keys, ROWS), columns = round_up(p.width, LANES);
  Word *keys, *values, *key_words, *queries, *gradients, *query_words, *gradient_words, *slope_words;
  Value *weights, *slopes;
  float *starts, *probabilities, *query_totals, *key_totals, *value_totals;

  Backward(const Problem& p, Arena& arena) : p(p) {
    for (Word** each : {&keys, &values, &key_words}) *each = arena.take<Word>(padded * p.width / PER_WORD);
    for (Word** each : {&queries, &gradients, &query_words, &gradient_words})
      *each = arena.take<Word>(QUERIES * columns / PER_WORD);
    for (Value** each : {&weights, &slopes}) *each = arena.take<Value>(KEYS * QUERIES);
    for (float** each : {&key_totals, &value_totals}) *each = arena.take<float>(padded * columns);
    slope_words = arena.take<Word>(KEYS * QUERIES / PER_WORD), query_totals = arena.take<float>(QUERIES * p.width);
    starts = arena.take<float>(padded), probabilities = arena.take<float>(ROWS * QUERIES);
  }

  template <int N>
  void add_columns(float* totals, const Value* factors, const Word* rows, Index block) {
    for (Index key = 0; key < block; key += ROWS) {
      Floats sums[ROWS][N];
      EACH_SUM(N) sums[row][v] = load(totals + (key + row) * columns + LANES * v);
      multiply(sums, (const Word*)(factors + key * QUERIES), QUERIES / PER_WORD, 1, rows, columns, QUERIES / PER_WORD);
      EACH_SUM(N) store(totals + (key + row) * columns + LANES * v, sums[row][v]);
    }
  }

  // Computes totals[keys, columns] += factors[keys, QUERIES] · rows, over words of queries.
  void add(float* totals, const Value* factors, const Word* rows, Index block) {
    constexpr int MOST = REGISTERS == 32 ? 5 : 3;
    constexpr decltype(&Backward::add_columns<1>) variants[] = {
        &Backward::add_columns<1>, &Backward::add_columns<2>, &Backward::add_columns<3>, &Backward::add_columns<4>,
        &Backward::add_columns<5>};
    for (Index column = 0, vectors; column < columns; column += LANES * vectors) {
      vectors = columns - column > MOST * LANES ? VECTORS : (columns - column) / LANES;
      (this->*variants[vectors - 1])(totals + column, factors, rows + column, block);
    }
  }

  void run_queries(Index head, Index query) {
    const Index width = p.width, count = std::min<Index>(QUERIES, p.queries - query);
    const Value *own = p.at(p.query, head, query), *gradient = p.at(p.output_gradient, head, query);
    to_lanes(p.at(p.output, head, query), p.output.token_step, count, width, queries);
    to_lanes(gradient, p.output_gradient.token_step, count, width, gradients);
    Floats expected[VECTORS] = {}, log_sums[VECTORS], factors[VECTORS];
    for (Index word = 0; word < width / PER_WORD; word++) EACH_VECTOR expected[v] =
        dot(expected[v], ((Words*)queries)[word * VECTORS + v], ((Words*)gradients)[word * VECTORS + v]);
    EACH_VECTOR log_sums[v] = load(p.log_sums + head * round_up(p.queries, QUERIES) + query + LANES * v);
    EACH_VECTOR factors[v] = all(1);
    to_lanes(own, p.query.token_step, count, width, queries);
    pack_rows(own, p.query.token_step, count, QUERIES, width, columns, query_words);
    pack_rows(gradient, p.output_gradient.token_step, count, QUERIES, width, columns, gradient_words);
    std::fill_n(query_totals, QUERIES * width, 0.0f);
    const float scale = p.scale() * LOG2_E;
    for (Index start = 0; start < padded; start += KEYS) {
      const Index block = std::min<Index>(KEYS, padded - start);
      for (Index key = 0; key < block; key += ROWS) {
        Floats sums[ROWS][VECTORS];
        EACH_SUM(VECTORS) sums[row][v] = all(starts[start + key + row]);
        multiply(sums, keys + (start + key) * width / PER_WORD, width / PER_WORD, 1, queries, QUERIES, width / PER_WORD);
        EACH_SUM(VECTORS) {
          Floats probability = power_of_two(sums[row][v] * scale - log_sums[v]);
          store(probabilities + row * QUERIES + LANES * v, probability), store(weights + (key + row) * QUERIES + LANES * v, probability);
          sums[row][v] = -expected[v];
        }
        multiply(sums, values + (start + key) * width / PER_WORD, width / PER_WORD, 1, gradients, QUERIES, width / PER_WORD);
        EACH_SUM(VECTORS) {
          sums[row][v] *= load(probabilities + row * QUERIES + LANES * v);
          store(slopes + (key + row) * QUERIES + LANES * v, sums[row][v]);
          if ((row + 1) % PER_WORD == 0)
            ((Words*)slope_words)[(key + row) / PER_WORD * VECTORS + v] =
                packed_from([&](int part) { return sums[row + 1 - PER_WORD + part][v]; });
        }
      }
      mix(query_totals, factors, key_words + start / PER_WORD * width, slope_words, block, width);
      add(key_totals + start * columns, slopes, query_words, block);
      add(value_totals + start * columns, weights, gradient_words, block);
    }
    EACH_VECTOR factors[v] = all(p.scale());
    from_lanes(query_totals, factors, count, width, p.at(p.query_gradient, head, query), p.query_gradient.token_step);
  }

  void run(Index head) {
    copy_rows(p.at(p.key, head, 0), p.key.token_step, p.keys, padded, p.width, keys);
    copy_rows(p.at(p.value, head, 0), p.value.token_step, p.keys, padded, p.width, values);
    pack_rows(p.at(p.key, head, 0), p.key.token_step, p.keys, padded, p.width, p.width, key_words);
    start_scores(p, head, starts);
    std::fill_n(key_totals, padded * columns, 0.0f), std::fill_n(value_totals, padded * columns, 0.0f);
    for (Index query = 0; query < p.queries; query += QUERIES) run_queries(head, query);
    for (Index key = 0; key < p.keys; key++)
      for (Index column = 0; column < columns; column += LANES) {
        Index at = key * columns + column;
        store(p.at(p.key_gradient, head, key) + column, load(key_totals + at) * p.scale(), first(p.width - column));
        store(p.at(p.value_gradient, head, key) + column, load(value_totals + at), first(p.width - column));
      }
  }
};

}  // namespace attention

extern "C" Index attend(const attention::Problem& p, char* scratch, Index threads) {
  Arena needed{nullptr};
  attention::Forward{p, needed};
  const Index blocks = round_up(p.queries, attention::QUERIES) / attention::QUERIES;
  if (scratch)
#pragma omp parallel num_threads(threads)
  {
    Arena arena{scratch + omp_get_thread_num() * needed.used};
    attention::Forward work(p, arena);
#pragma omp for schedule(guided, 2)
    for (Index task = 0; task < p.batch * p.heads * blocks; task++)
      work.run(task / blocks, task % blocks * attention::QUERIES);
  }
  return needed.used * threads;
}

extern "C" Index attend_backward(const attention::Problem& p, char* scratch, Index threads) {
  Arena needed{nullptr};
  attention::Backward{p, needed};
  threads = std::min(threads, p.batch * p.heads);
  if (scratch)
#pragma omp parallel num_threads(threads)
  {
    Arena arena{scratch + omp_get_thread_num() * needed.used};
    attention::Backward work(p, arena);
#pragma omp for schedule(dynamic)
    for (Index head = 0; head < p.batch * p.heads; head++) work.run(head);
  }
  return needed.used * threads;
}
