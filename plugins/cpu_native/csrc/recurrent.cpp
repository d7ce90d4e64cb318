#include "recurrent.h"

#include <cmath>

namespace treadle {
namespace {

void check_states(const States& states, int tokens, int64_t first, int64_t floats) {
  require(!states.starts.empty(), "a recurrent op needs states, with their sources and targets");
  require_starts(states.starts, tokens);
  require_equal(states.sources.size(), states.starts.size() - 1, "the number of state sources");
  require_equal(states.targets.size(), tokens, "the number of state targets");
  require(0 <= first && first <= states.rows.columns - floats,
          "an op's state must lie within a row of the states");
  require_below(states.sources, states.rows.rows + 1, "state sources", 1);
  require_below(states.targets, states.rows.rows + 1, "state targets", 1);
  for (const int32_t target : states.targets) {
    require(target < 0 || std::ranges::find(states.sources, target) == states.sources.end(),
            "no state can be both a source and a target");
  }
}

DeltaGates delta_gates(const DeltaRule& rule, int head, float a, float b) {
  const float x = a + rule.bias[head];
  const float softplus = x > 20 ? x : std::log1p(std::exp(x));
  const float exponent = -rule.rates[head] * softplus;
  // Dropping to 0 early keeps slow denormals out of the state.
  return {exponent < -60 ? 0 : std::exp(exponent), 1 / (1 + std::exp(-b)), 0, 0};
}

}  // namespace

void causal_conv(Runtime& runtime, const Convolution& op, const States& states, const Matrix& x,
                 const Matrix& out) {
  require(0 < op.size && op.size <= kMostTaps, "convolution: the size must be from 1 to 64");
  const int past = op.size - 1;
  const size_t columns = x.columns;
  require_equal(op.taps.size(), op.size * columns, "convolution: the number of weights");
  if (!op.bias.empty()) require_equal(op.bias.size(), columns, "convolution: the bias's size");
  require_shape(out, x.rows, x.columns, "convolution: a side of the result");
  check_states(states, x.rows, op.state, past * columns);

  // A thread takes one piece of consecutive tokens, so the rows that they share stay in cache.
  constexpr int kPiece = 1024;
  static constexpr float kZeros[kPiece] = {};
  const int pieces = divide_up(x.columns, kPiece);
  for_each_row(runtime, pieces * x.rows, 2 * kPiece, [&](int index) {
    const int token = index % x.rows, at = index / x.rows * kPiece;
    const int count = std::min(kPiece, x.columns - at);
    const auto start = std::ranges::upper_bound(states.starts, token) - 1;
    const auto kept = [&](int32_t row, int i) {
      return states.rows.row(row) + op.state + i * columns + at;
    };
    const int32_t source = states.sources[start - states.starts.begin()];
    const float* rows[kMostTaps];
    for (int i = 0, seen = token - past; i < op.size; i++, seen++) {
      rows[i] = seen >= *start ? x.row(seen) + at
                : source < 0   ? kZeros
                               : kept(source, past + seen - *start);
    }
    float* result = out.row(token) + at;
    const float* bias = op.bias.empty() ? nullptr : &op.bias[at];
    runtime.kernels.convolve(rows, op.size, &op.taps[at], columns, bias, count, result);
    runtime.kernels.activate(op.function, result, nullptr, count, result);
    const int32_t target = states.targets[token];
    for (int i = 0; target >= 0 && i < past; i++) std::copy_n(rows[i + 1], count, kept(target, i));
  });
}

void delta_rule(Runtime& runtime, const DeltaRule& op, const States& states, const Matrix& mixed,
                const Matrix& a, const Matrix& b, const Matrix& out) {
  const int heads = op.rates.size(), tokens = mixed.rows;
  require(0 < op.key_size && op.key_size <= kMaxHeadSize && op.value_size > 0,
          "delta rule: the key size must be from 1 to 512, and the value size positive");
  require(0 < op.key_heads && op.key_heads <= heads && heads % op.key_heads == 0,
          "delta rule: the value heads must be a multiple of the key heads");
  require_equal(op.bias.size(), heads, "delta rule: the bias's size");
  const int64_t keys = int64_t{op.key_heads} * op.key_size, values = int64_t{heads} * op.value_size;
  require_equal(mixed.columns, 2 * keys + values, "delta rule: the input's width");
  require_shape(a, tokens, heads, "delta rule: a side of a");
  require_shape(b, tokens, heads, "delta rule: a side of b");
  require_shape(out, tokens, values, "delta rule: a side of the result");
  check_states(states, tokens, op.state, values * op.key_size);

  const int sharing = heads / op.key_heads;
  auto* gates = runtime.scratch.reserve<DeltaGates>(size_t(heads) * tokens);  // [head][token]
  for_each_row(runtime, tokens, mixed.columns, [&](int token) {
    const auto unit_factor = [&](int64_t column) {
      return 1 /
             std::sqrt(runtime.kernels.sum_squares(mixed.row(token) + column, op.key_size) + 1e-6f);
    };
    for (int shared = 0; shared < op.key_heads; shared++) {
      const float query_factor = unit_factor(shared * op.key_size) / std::sqrt(float(op.key_size));
      const float key_factor = unit_factor(keys + shared * op.key_size);
      for (int head = shared * sharing; head < (shared + 1) * sharing; head++) {
        DeltaGates& own = gates[size_t(head) * tokens + token];
        own = delta_gates(op, head, a.row(token)[head], b.row(token)[head]);
        own.query_factor = query_factor;
        own.key_factor = key_factor;
      }
    }
  });

  const int strips = divide_up(op.value_size, kStripColumns), sequences = states.sources.size();
  runtime.pool.run(sequences * heads * strips, [&](int task) {
    const int sequence = task / strips / heads, head = task / strips % heads;
    const int first = states.starts[sequence], count = states.starts[sequence + 1] - first;
    if (count == 0) return;
    const int within = task % strips * kStripColumns, column = head * op.value_size + within;
    const int64_t state = op.state + int64_t{column} * op.key_size;
    const float* queries = mixed.row(first) + head / sharing * op.key_size;
    const int32_t source = states.sources[sequence];
    runtime.kernels.delta_rule({
        .tokens = count,
        .key_size = op.key_size,
        .width = std::min(kStripColumns, op.value_size - within),
        .queries = queries,
        .keys = queries + keys,
        .values = mixed.row(first) + 2 * keys + column,
        .stride = mixed.stride,
        .gates = gates + size_t(head) * tokens + first,
        .out = out.row(first) + column,
        .out_stride = out.stride,
        .source = source < 0 ? nullptr : states.rows.row(source) + state,
        .states = states.rows.data + state,
        .state_stride = states.rows.stride,
        .targets = &states.targets[first],
    });
  });
}

}  // namespace treadle
