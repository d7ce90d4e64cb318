// Building and running a compiled step from Python. An op copies the weights and caches that it
// uses, which shares their memory and keeps it alive.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "python/arrays.h"
#include "small_ops.h"
#include "step.h"

namespace treadle {
namespace {

using Floats = std::vector<float>;

void append_embed(Step& step, const PackedWeight& weight, Value out) {
  step.append({out}, [=](const Frame& f) { weight.read_rows(f.runtime, f.tokens, f[out]); });
}

void append_embed_positions(Step& step, const PackedWeight& weight, int offset, Value out) {
  step.append({out}, [=](const Frame& f) {
    weight.read_rows(f.runtime, f.sequences.positions, f[out], "positions", offset);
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
                   std::optional<Function> gate, std::optional<Value> residual, Value out) {
  step.append({x, residual.value_or(x), out}, [=](const Frame& f) {
    linear(f.runtime, f[x], weight, {bias, gate, residual ? f[*residual] : Matrix{}}, f[out]);
  });
}

void append_rotary_table(Step& step, const Floats& frequencies, float amplitude, Value out) {
  step.append({out}, [=](const Frame& f) {
    rotary_table(f.runtime, f.sequences.positions, frequencies, amplitude, f[out]);
  });
}

void append_rotary(Step& step, Value x, Value table, int head_size, Value out) {
  step.append({x, table, out},
              [=](const Frame& f) { rotary(f.runtime, f[x], f[table], head_size, f[out]); });
}

void append_write_cache(Step& step, KvCache cache, int layer, Value keys, Value values) {
  step.append({keys, values}, [=](const Frame& f) mutable {
    cache.write(f.runtime, layer, f[keys], f[values], f.slots);
  });
}

void append_attention(Step& step, const KvCache& cache, int layer, float scale, int window,
                      float soft_cap, Value queries, Value out) {
  step.append({queries, out}, [=](const Frame& f) {
    paged_attention(f.runtime, cache, {layer, scale, window, soft_cap}, f.sequences, f[queries],
                    f[out]);
  });
}

void append_activate(Step& step, Function function, bool gated, Value x, Value out) {
  step.append({x, out},
              [=](const Frame& f) { activate(f.runtime, function, gated, f[x], f[out]); });
}

void append_soft_cap(Step& step, Value x, float limit, Value out) {
  step.append({x, out}, [=](const Frame& f) { soft_cap(f.runtime, f[x], limit, f[out]); });
}

void append_scale(Step& step, Value x, float factor, Value out) {
  step.append({x, out}, [=](const Frame& f) { scale(f.runtime, f[x], factor, f[out]); });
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
  step.append({x, out}, [=](const Frame& f) { select_columns(f.runtime, f[x], columns, f[out]); });
}

void append_add(Step& step, Value a, Value b, Value out) {
  step.append({a, b, out}, [=](const Frame& f) { add(f.runtime, f[a], f[b], f[out]); });
}

void append_select_rows(Step& step, Value x, Value out) {
  step.append({x, out},
              [=](const Frame& f) { select_rows(f.runtime, f[x], f.logit_rows, f[out]); });
}

void run(Step& step, Runtime& runtime, IndexVector tokens, IndexVector positions, IndexVector slots,
         IndexVector starts, IndexMatrix block_tables, IndexVector logit_rows, FloatMatrix logits) {
  const Working working(runtime);
  step.run({runtime, indexes(tokens), indexes(slots), indexes(logit_rows),
            sequences(positions, starts, block_tables), matrix(logits)});
}

}  // namespace

void bind_step(nb::module_& module) {
  using namespace nb::literals;
  module.attr("LOGITS") = kLogits;
  nb::enum_<Function>(module, "Function")
      .value("silu", Function::kSilu)
      .value("gelu", Function::kGelu)
      .value("gelu_tanh", Function::kGeluTanh)
      .value("relu", Function::kRelu);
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
      .def("embed", append_embed)
      .def("embed_positions", append_embed_positions)
      .def("layer_norm", append_layer_norm)
      .def("rms_norm", append_rms_norm)
      .def("linear", append_linear, "x"_a, "weight"_a, "bias"_a, "gate"_a.none(),
           "residual"_a.none(), "out"_a)
      .def("rotary_table", append_rotary_table)
      .def("rotary", append_rotary)
      .def("write_cache", append_write_cache)
      .def("attention", append_attention)
      .def("activate", append_activate)
      .def("soft_cap", append_soft_cap)
      .def("scale", append_scale)
      .def("concat", append_concat)
      .def("select_columns", append_select_columns)
      .def("add", append_add)
      .def("select_rows", append_select_rows)
      .def("run", run, "runtime"_a, "tokens"_a.noconvert(), "positions"_a.noconvert(),
           "slots"_a.noconvert(), "starts"_a.noconvert(), "block_tables"_a.noconvert(),
           "logit_rows"_a.noconvert(), "logits"_a.noconvert());
}

}  // namespace treadle
