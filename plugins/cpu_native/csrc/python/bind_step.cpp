// Building and running a compiled step from Python. An op copies the weights and caches that it
// uses, which shares their memory and keeps it alive.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bidirectional_attention.h"
#include "experts.h"
#include "python/arrays.h"
#include "routing.h"
#include "small_ops.h"
#include "step.h"
#include "work.h"

namespace treadle {
namespace {

void append_embed(Step& step, const PackedWeight& weight, Value out) {
  step.append({out}, [=](const Frame& f) { weight.read_rows(f.runtime, f.tokens, f[out]); });
}

void append_embed_positions(Step& step, const PackedWeight& weight, int offset, Value out) {
  step.append({out}, [=](const Frame& f) {
    weight.read_rows(f.runtime, f.positions, f[out], "positions", offset);
  });
}

void append_embed_types(Step& step, const PackedWeight& weight, Value out) {
  step.append({out}, [=](const Frame& f) {
    const std::vector<int32_t> zeros(f.token_types.empty() ? f.tokens.size() : 0);
    weight.read_rows(f.runtime, zeros.empty() ? f.token_types : zeros, f[out], "token types");
  });
}

void append_input(Step& step, int index, Value out) {
  step.append({out}, [=](const Frame& f) {
    require_below({&index, 1}, f.inputs.size(), "the input");
    concat(f.runtime, {&f.inputs[index], 1}, f[out]);
  });
}

void append_layer_norm(Step& step, Value x, const Floats& weight, const Floats& bias, float epsilon,
                       Value out) {
  step.append({x, out},
              [=](const Frame& f) { layer_norm(f.runtime, f[x], weight, bias, epsilon, f[out]); });
}

void append_rms_norm(Step& step, Value x, const Floats& weight, float epsilon, Value out) {
  step.append({x, out},
              [=](const Frame& f) { rms_norm(f.runtime, f[x], weight, epsilon, f[out]); });
}

void append_linear(Step& step, Value x, const PackedWeight& weight, const Floats& bias,
                   std::optional<Function> gate, std::optional<Value> residual, Value out,
                   std::optional<Function> activation, std::optional<int> site) {
  step.append({x, residual.value_or(x), out}, [=](const Frame& f) {
    AfterMatmul after{bias, gate, residual ? f[*residual] : Matrix{}, activation};
    std::optional<LowRankProducts> adapters;
    if (const auto& rows = f.adapters[x.selected]; site && !rows.empty()) {
      after.adapters = &adapters.emplace(f.runtime, rows, *site, f[x]);
    }
    linear(f.runtime, f[x], weight, after, f[out]);
  });
  step.multiplies([=](const Frame& f) {
    expect_linear(f.runtime, weight, gate.has_value(), f.rows(x.selected));
  });
  step.meter([=](const Frame& f) { return matmul_work(weight, f[x].rows); });
}

void append_rotary_table(Step& step, const Floats& frequencies, float amplitude, Value out) {
  step.append({out}, [=](const Frame& f) {
    rotary_table(f.runtime, f.positions, frequencies, amplitude, f[out]);
  });
}

void append_axial_table(Step& step, Value coordinates, const std::vector<int32_t>& axes,
                        const Floats& frequencies, float amplitude, Value out) {
  step.append({coordinates, out}, [=](const Frame& f) {
    rotary_table(f.runtime, f[coordinates], axes, frequencies, amplitude, f[out]);
  });
}

void append_rotary(Step& step, Value x, Value table, int head_size, Value out) {
  step.append({x, table, out},
              [=](const Frame& f) { rotary(f.runtime, f[x], f[table], head_size, f[out]); });
}

void append_write_cache(Step& step, KvCache cache, int group, int layer, Value keys, Value values) {
  step.append({keys, values}, [=](const Frame& f) mutable {
    cache.write(f.runtime, layer, f[keys], f[values], f.pages(group).slots);
  });
}

void append_attention(Step& step, const KvCache& cache, int group, int layer, float scale,
                      int window, float soft_cap, const Floats& sinks, Value queries, Value out,
                      std::optional<Value> ahead) {
  step.append({queries, ahead.value_or(queries), out}, [=](const Frame& f) {
    paged_attention(f.runtime, cache,
                    {layer, scale, window, soft_cap, sinks, ahead ? f[*ahead] : Matrix{}},
                    f.pages(group).sequences, f[queries], f[out]);
  });
  step.meter([=](const Frame& f) {
    return attention_work(cache, f.pages(group).sequences, window, queries.columns);
  });
}

void append_bidirectional_attention(Step& step, Value queries, Value keys, Value values,
                                    int head_size, float scale, bool rounded, Value out) {
  step.append({queries, keys, values, out}, [=](const Frame& f) {
    bidirectional_attention(f.runtime, {head_size, scale, rounded}, f.starts, f[queries], f[keys],
                            f[values], f[out]);
  });
  step.meter([=](const Frame& f) {
    double pairs = 0;
    for (size_t i = 1; i < f.starts.size(); i++) {
      pairs += double(f.starts[i] - f.starts[i - 1]) * (f.starts[i] - f.starts[i - 1]);
    }
    return Work{.products = 2 * pairs * queries.columns};
  });
}

void append_activate(Step& step, Function function, bool gated, Value x, Value out) {
  step.append({x, out},
              [=](const Frame& f) { activate(f.runtime, function, gated, f[x], f[out]); });
}

void append_soft_cap(Step& step, Value x, float limit, Value out) {
  step.append({x, out}, [=](const Frame& f) { soft_cap(f.runtime, f[x], limit, f[out]); });
}

void append_clamp(Step& step, Value x, float low, float high, Value out) {
  step.append({x, out}, [=](const Frame& f) { clamp(f.runtime, f[x], low, high, f[out]); });
}

void append_scale(Step& step, Value x, float factor, Value out) {
  step.append({x, out}, [=](const Frame& f) { scale(f.runtime, f[x], factor, f[out]); });
}

void append_scale_columns(Step& step, Value x, const Floats& factors, Value out) {
  step.append({x, out}, [=](const Frame& f) { scale_columns(f.runtime, f[x], factors, f[out]); });
}

void append_scale_by_position(Step& step, Value x, float growth, int period, Value out) {
  step.append({x, out}, [=](const Frame& f) {
    scale_by_position(f.runtime, f[x], f.positions, growth, period, f[out]);
  });
}

void append_multiply(Step& step, Function function, Value x, Value gate, Value out) {
  step.append({x, gate, out},
              [=](const Frame& f) { multiply(f.runtime, function, f[x], f[gate], f[out]); });
}

void append_route(Step& step, Value logits, int top_k, bool by_sigmoid, bool normalize,
                  float epsilon, const Floats& bias, const Floats& scales, Value out) {
  const Router router{top_k, by_sigmoid, normalize, epsilon, bias, scales};
  step.append({logits, out}, [=](const Frame& f) { route(f.runtime, router, f[logits], f[out]); });
}

void append_experts(Step& step, Value x, Value routes, const ExpertMatrices& gates,
                    const ExpertMatrices& ups, const ExpertMatrices& downs, Function function,
                    std::optional<float> limit, float sharpness, Value out) {
  const Experts experts(gates, ups, downs, {function, limit, sharpness});
  step.append({x, routes, out},
              [=](const Frame& f) { experts.run(f.runtime, f[x], f[routes], f[out]); });
  step.meter([each = std::array{gates.weights[0], ups.weights[0], downs.weights[0]},
              routes](const Frame& f) { return experts_work(each, f[routes]); });
}

void append_causal_conv(Step& step, Value x, const Floats& taps, int size, const Floats& bias,
                        Function function, int64_t state, Value out) {
  const Convolution convolution{taps, size, bias, function, state};
  step.append({x, out},
              [=](const Frame& f) { causal_conv(f.runtime, convolution, f.states, f[x], f[out]); });
}

void append_delta_rule(Step& step, Value mixed, Value a, Value b, int key_heads, int key_size,
                       int value_size, const Floats& rates, const Floats& bias, int64_t state,
                       Value out) {
  const DeltaRule rule{key_heads, key_size, value_size, rates, bias, state};
  step.append({mixed, a, b, out}, [=](const Frame& f) {
    delta_rule(f.runtime, rule, f.states, f[mixed], f[a], f[b], f[out]);
  });
  step.meter(
      [=](const Frame& f) { return delta_rule_work(f.states, double(out.columns) * key_size); });
}

void append_concat(Step& step, const std::vector<Value>& parts, Value out) {
  std::vector<Value> values = parts;
  values.push_back(out);
  step.append(values, [=](const Frame& f) {
    std::vector<Matrix> matrices;
    for (const Value& part : parts) matrices.push_back(f[part]);
    concat(f.runtime, matrices, f[out]);
  });
}

void append_select_columns(Step& step, Value x, const std::vector<int32_t>& columns, Value out) {
  const std::vector<ColumnRun> runs = column_runs(columns);
  step.append({x, out}, [=](const Frame& f) { select_columns(f.runtime, f[x], runs, f[out]); });
}

void append_add(Step& step, Value a, Value b, Value out) {
  step.append({a, b, out}, [=](const Frame& f) { add(f.runtime, f[a], f[b], f[out]); });
}

void append_select_rows(Step& step, Value x, Value out) {
  step.append({x, out},
              [=](const Frame& f) { select_rows(f.runtime, f[x], f.logit_rows, f[out]); });
}

std::vector<OpProfile> run(
    Step& step, Runtime& runtime, IndexVector tokens, IndexVector positions, IndexVector starts,
    const std::vector<std::pair<IndexVector, IndexMatrix>>& groups, IndexVector logit_rows,
    FloatMatrix logits, std::optional<FloatMatrix> states, std::optional<IndexVector> sources,
    std::optional<IndexVector> targets, bool profiled, std::optional<IndexVector> token_types,
    const std::vector<const Adapter*>& adapters, std::optional<IndexVector> adapter_indexes,
    const std::vector<FloatMatrix>& inputs) {
  Frame frame{runtime, indexes(tokens), indexes(positions), indexes(logit_rows), {},
              {},      matrix(logits)};
  frame.starts = indexes(starts);
  if (token_types) frame.token_types = indexes(*token_types);
  for (const FloatMatrix& input : inputs) frame.inputs.push_back(matrix(input));
  for (const auto& [slots, block_tables] : groups) {
    frame.groups.push_back({indexes(slots), sequences(positions, starts, block_tables)});
  }
  if (states && sources && targets) {
    frame.states = {matrix(*states), indexes(starts), indexes(*sources), indexes(*targets)};
  }
  if (adapter_indexes) {
    const Indexes owners = indexes(*adapter_indexes);
    require_equal(owners.size(), frame.rows(false), "the number of adapter indexes");
    frame.adapters[false] = rows_by_adapter(adapters, owners);
    frame.adapters[true] = rows_by_adapter(adapters, owners, &frame.logit_rows);
  }
  const Working working(runtime);
  std::vector<OpProfile> profile;
  step.run(std::move(frame), profiled ? &profile : nullptr);
  return profile;
}

}  // namespace

void bind_step(nb::module_& module) {
  using namespace nb::literals;
  module.attr("LOGITS") = kLogits;
  nb::enum_<Function>(module, "Function")
      .value("silu", Function::kSilu)
      .value("gelu", Function::kGelu)
      .value("gelu_tanh", Function::kGeluTanh)
      .value("relu", Function::kRelu)
      .value("sigmoid", Function::kSigmoid)
      .value("identity", Function::kIdentity);
  nb::class_<ExpertMatrices>(module, "ExpertMatrices")
      .def(nb::init<std::vector<PackedWeight>, std::vector<Floats>>(), "weights"_a, "biases"_a);
  nb::class_<Value>(module, "Value")
      .def(nb::init<int, int, int, int, bool>(), "buffer"_a, "stride"_a, "offset"_a, "columns"_a,
           "selected"_a)
      .def_ro("buffer", &Value::buffer)
      .def_ro("stride", &Value::stride)
      .def_ro("offset", &Value::offset)
      .def_ro("columns", &Value::columns)
      .def_ro("selected", &Value::selected);
  nb::class_<Step>(module, "Step")
      .def(nb::init<>())
      .def("__len__", &Step::size)
      .def("embed", append_embed)
      .def("embed_positions", append_embed_positions)
      .def("embed_types", append_embed_types)
      .def("input", append_input)
      .def("layer_norm", append_layer_norm)
      .def("rms_norm", append_rms_norm)
      .def("linear", append_linear, "x"_a, "weight"_a, "bias"_a, "gate"_a.none(),
           "residual"_a.none(), "out"_a, "activation"_a = nb::none(), "site"_a = nb::none())
      .def("rotary_table", append_rotary_table)
      .def("axial_table", append_axial_table)
      .def("rotary", append_rotary)
      .def("write_cache", append_write_cache)
      .def("attention", append_attention, "cache"_a, "group"_a, "layer"_a, "scale"_a, "window"_a,
           "soft_cap"_a, "sinks"_a, "queries"_a, "out"_a, "ahead"_a = nb::none())
      .def("bidirectional_attention", append_bidirectional_attention)
      .def("activate", append_activate)
      .def("soft_cap", append_soft_cap)
      .def("clamp", append_clamp)
      .def("scale", append_scale)
      .def("scale_columns", append_scale_columns)
      .def("scale_by_position", append_scale_by_position)
      .def("multiply", append_multiply)
      .def("route", append_route)
      .def("experts", append_experts, "x"_a, "routes"_a, "gates"_a, "ups"_a, "downs"_a,
           "function"_a, "limit"_a.none(), "sharpness"_a, "out"_a)
      .def("causal_conv", append_causal_conv)
      .def("delta_rule", append_delta_rule)
      .def("concat", append_concat)
      .def("select_columns", append_select_columns)
      .def("add", append_add)
      .def("select_rows", append_select_rows)
      .def("run", run, "runtime"_a, "tokens"_a.noconvert(), "positions"_a.noconvert(),
           "starts"_a.noconvert(), "groups"_a.noconvert(), "logit_rows"_a.noconvert(),
           "logits"_a.noconvert(), "states"_a.noconvert() = nb::none(),
           "sources"_a.noconvert() = nb::none(), "targets"_a.noconvert() = nb::none(),
           "profiled"_a = false, "token_types"_a.noconvert() = nb::none(),
           "adapters"_a = nb::tuple(), "adapter_indexes"_a.noconvert() = nb::none(),
           "inputs"_a.noconvert() = nb::tuple());
}

}  // namespace treadle
