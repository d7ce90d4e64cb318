// The Python module: tiers, weights, the cache, and each hook's kernel on its own.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "linear.h"
#include "python/arrays.h"
#include "sampler.h"

namespace treadle {
namespace {

using namespace nb::literals;

void bind_tiers(nb::module_& module) {
  module.def("cpu_features", detect_features);
  module.def("tiers", [] {
    std::vector<std::pair<std::string, Features>> needs;
    for (const Tier& tier : built_tiers()) needs.emplace_back(tier.name, tier.needs);
    return needs;
  });
}

using ByteMatrix = std::optional<Array<const uint8_t, 2>>;

ByteRows byte_rows(const ByteMatrix& array) {
  if (!array) return {};
  return {reinterpret_cast<const char*>(array->data()), side(*array, 0), side(*array, 1)};
}

void pack(PackedWeight* self, Runtime& runtime, const std::string& format, ByteMatrix codes,
          ByteMatrix scales, ByteMatrix offsets, ByteMatrix scale_units, ByteMatrix offset_units,
          ByteMatrix column_scales, ByteMatrix row_scales) {
  const CanonicalWeight source{format,
                               byte_rows(codes),
                               {byte_rows(scales), byte_rows(offsets)},
                               {byte_rows(scale_units), byte_rows(offset_units)},
                               byte_rows(column_scales),
                               byte_rows(row_scales)};
  const Working working(runtime);
  new (self) PackedWeight(runtime, source);
}

void bind_weights(nb::module_& module) {
  module.attr("PANEL_ROWS") = kPanelRows;
  module.def("formats", [] {
    std::vector<std::string> names;
    for_each_format([&]<class>(int, const char* name) { names.push_back(name); });
    return names;
  });
  nb::class_<PackedWeight>(module, "PackedWeight")
      .def("__init__", pack, "runtime"_a, "format"_a, "codes"_a.noconvert(),
           "scales"_a.noconvert() = nb::none(), "offsets"_a.noconvert() = nb::none(),
           "scale_units"_a.noconvert() = nb::none(), "offset_units"_a.noconvert() = nb::none(),
           "column_scales"_a.noconvert() = nb::none(), "row_scales"_a.noconvert() = nb::none())
      .def_ro("format", &PackedWeight::format)
      .def_ro("rows", &PackedWeight::rows)
      .def_ro("columns", &PackedWeight::columns);
  module.def(
      "read_rows",
      [](Runtime& runtime, const PackedWeight& weight, IndexVector rows, FloatMatrix out) {
        const Working working(runtime);
        weight.read_rows(runtime, indexes(rows), matrix(out));
      },
      "runtime"_a, "weight"_a, "rows"_a.noconvert(), "out"_a.noconvert());
  module.def(
      "matmul",
      [](Runtime& runtime, FloatMatrix x, const PackedWeight& weight, FloatMatrix out) {
        const Working working(runtime);
        linear(runtime, matrix(x), weight, {}, matrix(out));
      },
      "runtime"_a, "x"_a.noconvert(), "weight"_a, "out"_a.noconvert());
}

void bind_adapters(nb::module_& module) {
  module.attr("RANK_TILE") = kRankTile;
  module.attr("RANK_COLUMNS") = kRankColumns;
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<>())
      .def(
          "add",
          [](Adapter& adapter, int site, int first_panel, int columns, bool is_half, float scale,
             ByteMatrix a, ByteMatrix b) {
            adapter.add(site, first_panel, columns, is_half, scale, byte_rows(a), byte_rows(b));
          },
          "site"_a, "first_panel"_a, "columns"_a, "is_half"_a, "scale"_a, "a"_a.noconvert(),
          "b"_a.noconvert());
}

void bind_cache(nb::module_& module) {
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  nb::enum_<CacheType>(module, "CacheType")
      .value("float16", CacheType::kFloat16)
      .value("bfloat16", CacheType::kBfloat16)
      .value("float32", CacheType::kFloat32)
      .value("int8", CacheType::kInt8)
      .value("int16", CacheType::kInt16)
      .value("rot_int8", CacheType::kRotInt8);
  module.def(
      "head_bytes",
      [](CacheType type, int head_size) { return head_layout(type, head_size).bytes; }, "type"_a,
      "head_size"_a);
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<CacheType, int, int, int, int>(), "type"_a, "layers"_a, "heads"_a,
           "head_size"_a, "blocks"_a)
      .def_prop_ro("block_bytes", &KvCache::block_bytes)
      .def("copy_block", &KvCache::copy_block, "source"_a, "target"_a)
      .def(
          "read_block",
          [](const KvCache& cache, int block, Array<uint8_t, 1> out) {
            const nb::gil_scoped_release release;
            cache.read_block(block, {out.data(), out.size()});
          },
          "block"_a, "out"_a.noconvert())
      .def(
          "write_block",
          [](KvCache& cache, int block, Array<const uint8_t, 1> data) {
            const nb::gil_scoped_release release;
            cache.write_block(block, {data.data(), data.size()});
          },
          "block"_a, "data"_a.noconvert());
  module.def(
      "write_cache",
      [](Runtime& runtime, KvCache& cache, int layer, FloatMatrix keys, FloatMatrix values,
         IndexVector slots) {
        const Working working(runtime);
        cache.write(runtime, layer, matrix(keys), matrix(values), indexes(slots));
      },
      "runtime"_a, "cache"_a, "layer"_a, "keys"_a.noconvert(), "values"_a.noconvert(),
      "slots"_a.noconvert());
  module.def(
      "attention",
      [](Runtime& runtime, const KvCache& cache, int layer, float scale, int window, float soft_cap,
         IndexVector positions, IndexVector starts, IndexMatrix block_tables, FloatMatrix queries,
         FloatMatrix out) {
        const Working working(runtime);
        paged_attention(runtime, cache, {layer, scale, window, soft_cap},
                        sequences(positions, starts, block_tables), matrix(queries), matrix(out));
      },
      "runtime"_a, "cache"_a, "layer"_a, "scale"_a, "window"_a, "soft_cap"_a,
      "positions"_a.noconvert(), "starts"_a.noconvert(), "block_tables"_a.noconvert(),
      "queries"_a.noconvert(), "out"_a.noconvert());
}

void draw_tokens(Runtime& runtime, FloatMatrix logits, Array<const float, 1> temperature,
                 IndexVector top_k, Array<const float, 1> top_p, Array<const float, 1> min_p,
                 Array<const double, 1> uniform, Array<int32_t, 1> out) {
  const Matrix rows = matrix(logits);
  for (const size_t size :
       {temperature.size(), top_k.size(), top_p.size(), min_p.size(), uniform.size(), out.size()}) {
    require_equal(size, rows.rows, "sampler: the number of draws");
  }
  const Working working(runtime);
  runtime.pool.run(rows.rows, [&](int row) {
    out(row) = draw_token(runtime.kernels, {rows.row(row), size_t(rows.columns)},
                          {temperature(row), top_k(row), top_p(row), min_p(row), uniform(row)});
  });
}

}  // namespace
}  // namespace treadle

NB_MODULE(_native, module) {
  using namespace treadle;
  // A server exits with its model still loaded.
  nb::set_leak_warnings(false);
  module.attr("STAMP") = TREADLE_STAMP;
  bind_tiers(module);
  bind_runtime(module);
  bind_weights(module);
  bind_adapters(module);
  bind_cache(module);
  bind_step(module);
  module.def("draw_tokens", draw_tokens, "runtime"_a, "logits"_a.noconvert(),
             "temperature"_a.noconvert(), "top_k"_a.noconvert(), "top_p"_a.noconvert(),
             "min_p"_a.noconvert(), "uniform"_a.noconvert(), "out"_a.noconvert());
}
