#include "experts.h"

#include <numeric>

#include "prepared_rows.h"

namespace treadle {
namespace {

// Experts run in waves of about this many rows for each thread, whose values then stay in cache.
constexpr int kWaveRows = 96;

// A token's use of an expert.
struct Choice {
  int token;
  float share;
};

// The choices of one expert, or as many of them as one product takes.
struct Slice {
  int expert;
  std::span<const Choice> choices;
  int row = 0;  // where it starts in its wave

  int rows() const { return choices.size(); }
};

// Sets `choices` in order of expert, and returns their slices.
std::vector<Slice> sort_by_expert(const Matrix& routes, int experts, std::vector<Choice>& choices) {
  const int top_k = routes.columns / 2;
  std::vector<int> starts(experts + 1);
  for (int token = 0; token < routes.rows; token++) {
    float least = 0;
    for (const float number : std::span(routes.row(token), top_k)) {
      require(least <= number && number < experts,
              "experts: a route must have the numbers of real experts, in ascending order");
      least = int(number) + 1;
      starts[int(number) + 1]++;
    }
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  choices.resize(starts.back());
  std::vector<Slice> slices;
  for (int expert = 0; expert < experts; expert++) {
    for (int at = starts[expert]; at < starts[expert + 1]; at += kMostTokens) {
      slices.push_back(
          {expert, {&choices[at], size_t(std::min(kMostTokens, starts[expert + 1] - at))}});
    }
  }
  for (int token = 0; token < routes.rows; token++) {
    const float* route = routes.row(token);
    for (int i = 0; i < top_k; i++) choices[starts[int(route[i])]++] = {token, route[top_k + i]};
  }
  return slices;
}

// Leaves function(gates) * ups equal to the clamped gate. Like the function, it keeps NaN.
void clamp_gate(float limit, float sharpness, int count, float* gates, float* ups) {
  for (int i = 0; i < count; i++) {
    gates[i] = std::min(gates[i], limit) * sharpness;
    ups[i] = (std::max(std::min(ups[i], limit), -limit) + 1) / sharpness;
  }
}

}  // namespace

// Some slices, of which each stage is one list of tasks.
class Experts::Wave {
 public:
  Wave(Runtime& runtime, const Experts& experts, std::span<const Slice> slices, int rows)
      : runtime_(runtime),
        experts_(experts),
        slices_(slices),
        for_gates_(runtime, experts.gates_.weights[0], rows),
        for_ups_(runtime, experts.ups_.weights[0], rows),
        for_downs_(runtime, experts.downs_.weights[0], rows),
        share_inputs_(experts.share_inputs_),
        gates_(padded(rows, experts.downs_.weights[0].columns)),
        ups_(gates_),
        results_(padded(rows, experts.downs_.weights[0].rows)) {
    const size_t sizes[] = {for_gates_.bytes(), share_inputs_ ? 0 : for_ups_.bytes(),
                            for_downs_.bytes(), bytes(gates_),
                            bytes(ups_),        bytes(results_)};
    const auto parts = runtime.scratch.reserve_parts(sizes);
    for_gates_.place(parts[0]);
    for_ups_.place(parts[share_inputs_ ? 0 : 1]);
    for_downs_.place(parts[2]);
    gates_.data = reinterpret_cast<float*>(parts[3]);
    ups_.data = reinterpret_cast<float*>(parts[4]);
    results_.data = reinterpret_cast<float*>(parts[5]);
  }

  // `rotated` is null, or has all of x as every gate and up takes it.
  void add_to(const Matrix& x, const PreparedRows* rotated, const Matrix& out) const {
    for_each_row(x.columns, [&](int row, int expert, int token) {
      if (rotated) return for_gates_.copy_rotated(row, *rotated, token);
      prepare(for_gates_, experts_.gates_.weights[expert], row, x.row(token));
      if (!share_inputs_) prepare(for_ups_, experts_.ups_.weights[expert], row, x.row(token));
    });
    // Whole matrices follow one another, since memory is fastest in long runs.
    const Product first[] = {{for_gates_, experts_.gates_, gates_},
                             {for_ups_, experts_.ups_, ups_}};
    multiply(first);
    for_each_row(2 * gates_.columns, [&](int row, int expert, int) {
      const auto& [function, limit, sharpness] = experts_.gate_;
      float *gates = gates_.row(row), *ups = ups_.row(row);
      if (limit) clamp_gate(*limit, sharpness, gates_.columns, gates, ups);
      runtime_.kernels.activate(function, gates, ups, gates_.columns, gates);
      prepare(for_downs_, experts_.downs_.weights[expert], row, gates);
    });
    const Product second[] = {{for_downs_, experts_.downs_, results_}};
    multiply(second);
    add_results(out);
  }

 private:
  struct Product {
    const PreparedRows& x;
    const ExpertMatrices& matrices;
    const Matrix& out;
  };

  // One more cache line keeps the rows of a panel from all falling in the same sets of the cache.
  static Matrix padded(int rows, int columns) {
    return {nullptr, rows, columns, round_up(columns, kPanelRows) + kCacheLine / sizeof(float)};
  }

  static size_t bytes(const Matrix& matrix) { return matrix.rows * matrix.stride * sizeof(float); }

  static void prepare(const PreparedRows& prepared, const PackedWeight& weight, int row,
                      const float* x) {
    for (int run = 0; run < prepared.runs(); run++) prepared.prepare(weight, row, run, x);
  }

  // Calls body(row, expert, token).
  template <class Body>
  void for_each_row(int64_t floats_in_each, const Body& body) const {
    int rows = 0;
    for (const Slice& slice : slices_) rows += slice.rows();
    runtime_.pool.run_light(slices_.size(), rows * floats_in_each, [&](int task) {
      int row = slices_[task].row;
      for (const Choice& choice : slices_[task].choices)
        body(row++, slices_[task].expert, choice.token);
    });
  }

  // The products have the same width.
  void multiply(std::span<const Product> products) const {
    const int count = products.size();
    const Panels& alike = products[0].matrices.weights[0].memory();
    alike.for_each(runtime_.pool, slices_.size() * count, false, [&](int index, int panel) {
      const Slice& slice = slices_[index / count];
      const auto& [x, matrices, out] = products[index % count];
      const int expert = slice.expert;
      alignas(kCacheLine) float sums[kMostTokens * kPanelRows];
      for (int t = 0; t < slice.rows(); t++) {  // the weights have driven these out of the cache
        const float* target = out.row(slice.row + t) + panel * kPanelRows;
        __builtin_prefetch(target, 1);
        __builtin_prefetch(target + kPanelRows - 1, 1);
      }
      x.multiply(matrices.weights[expert], panel, matrices.biases[expert], slice.row, slice.rows(),
                 sums);
      store_panel(sums, panel, slice.row, slice.rows(), out);
    });
  }

  // A task takes whole tokens, and so adds each one's experts in ascending order.
  void add_results(const Matrix& out) const {
    const int tasks = std::min(out.rows, runtime_.pool.threads());
    runtime_.pool.run(tasks, [&](int task) {
      for (const Slice& slice : slices_) {
        for (int i = 0; i < slice.rows(); i++) {
          const auto [token, share] = slice.choices[i];
          if (token % tasks != task) continue;
          runtime_.kernels.add_scaled(results_.row(slice.row + i), share, out.columns,
                                      out.row(token));
        }
      }
    });
  }

  Runtime& runtime_;
  const Experts& experts_;
  const std::span<const Slice> slices_;
  PreparedRows for_gates_, for_ups_, for_downs_;
  const bool share_inputs_;
  Matrix gates_, ups_, results_;
};

ExpertMatrices::ExpertMatrices(std::vector<PackedWeight> each_weight, std::vector<Floats> each_bias)
    : weights(std::move(each_weight)), biases(std::move(each_bias)) {
  require(!weights.empty(), "experts: there must be at least one");
  const PackedWeight& first = weights[0];
  for (const PackedWeight& weight : weights) {
    require(weight.format == first.format && weight.rows == first.rows &&
                weight.columns == first.columns,
            "experts: their matrices must share a shape and a format");
  }
  if (!biases.empty())
    require_equal(biases.size(), weights.size(), "experts: the number of biases");
  for (const Floats& bias : biases)
    require_equal(bias.size(), first.rows, "experts: a bias's size");
  biases.resize(weights.size());
}

Experts::Experts(ExpertMatrices gates, ExpertMatrices ups, ExpertMatrices downs, ExpertGate gate)
    : gates_(std::move(gates)), ups_(std::move(ups)), downs_(std::move(downs)), gate_(gate) {
  const PackedWeight& down = downs_.weights[0];
  for (const ExpertMatrices* each : {&gates_, &ups_}) {
    require_equal(each->weights.size(), downs_.weights.size(), "experts: the number of matrices");
    require_equal(each->weights[0].rows, down.columns, "experts: a matrix's height");
    require_equal(each->weights[0].columns, down.rows, "experts: a matrix's width");
    for (const PackedWeight& weight : each->weights) {
      share_inputs_ &= weight.takes_inputs_of(gates_.weights[0]);
    }
  }
}

void Experts::run(Runtime& runtime, const Matrix& x, const Matrix& routes,
                  const Matrix& out) const {
  require_equal(x.columns, downs_.weights[0].rows, "experts: the activations' width");
  require_equal(routes.rows, x.rows, "experts: the number of routes");
  require(routes.columns % 2 == 0, "experts: a route must have a weight for each number");
  require_shape(out, x.rows, x.columns, "experts: a side of the result");
  std::vector<Choice> choices;
  std::vector<Slice> slices = sort_by_expert(routes, downs_.weights.size(), choices);
  for_each_row(runtime, out.rows, out.columns,
               [&](int row) { std::fill_n(out.row(row), out.columns, 0.f); });

  // A token is rotated once, and not for each of its experts. The waves take all the scratch
  // memory.
  const PackedWeight& gate = gates_.weights[0];
  const bool rotate_once = share_inputs_ && gate.column_scales();
  PreparedRows rotated(runtime, gate, rotate_once ? x.rows : 0);
  const auto memory = std::make_unique_for_overwrite<char[]>(rotated.bytes() + kCacheLine);
  rotated.place(memory.get() + -uintptr_t(memory.get()) % kCacheLine);
  if (rotate_once) {
    for_each_row(runtime, x.rows, x.columns,
                 [&](int row) { rotated.prepare(gate, row, 0, x.row(row)); });
  }

  int tile = 1;  // a slice starts a tile in each of the three formats
  for (const ExpertMatrices* each : {&gates_, &ups_, &downs_}) {
    tile = std::lcm(tile, runtime.kernels.matmul.of[each->weights[0].format].tile_tokens);
  }
  for (auto first = slices.begin(), end = first; first != slices.end(); first = end) {
    int rows = 0;
    for (int used = 0; end != slices.end() && used < kWaveRows * runtime.pool.threads(); end++) {
      end->row = rows;
      rows += round_up(end->rows(), tile);
      used += end->rows();
    }
    Wave(runtime, *this, {first, end}, rows).add_to(x, rotate_once ? &rotated : nullptr, out);
  }
}

}  // namespace treadle
