#include "linear.h"

#include "prepared_rows.h"
#include "small_ops.h"

namespace treadle {
namespace {

// With so few, memory is the limit, and tokens cannot be cut into more tasks.
constexpr int kFewTokens = 4;

// Whether a gate's panels and the other half's are tasks of their own, and are joined afterwards.
bool gates_apart(const Runtime& runtime, const PackedWeight& weight, int tokens) {
  if (tokens > kFewTokens) return false;
  if (weight.panels() / 2 < runtime.pool.threads()) return true;
  // A hardware prefetcher would lose its lead at each turn between the halves.
  return runtime.tuning.streaming == Streaming::kHardware &&
         !weight.memory().has_short_runs(runtime.pool);
}

// Where that leaves threads with no panel, a rotated weight's are cut along their columns. Other
// formats add floats along a row, so a cut would change their results.
int pieces_of(const Runtime& runtime, const PackedWeight& weight, int tokens) {
  constexpr int kFewestColumns = 512;
  const int threads = runtime.pool.threads();
  if (tokens > kFewTokens || weight.panels() >= threads || !weight.column_scales()) return 1;
  return std::max(
      1, std::min(weight.columns / kFewestColumns, divide_up(4 * threads, weight.panels())));
}

class Linear {
 public:
  Linear(Runtime& runtime, const Matrix& x, const PackedWeight& weight, const AfterMatmul& after,
         const Matrix& out)
      : runtime_(runtime),
        x_(x),
        weight_(weight),
        after_(after),
        out_(out),
        prepared_(runtime, weight, x.rows),
        pieces_(after.gate ? 1 : pieces_of(runtime, weight, x.rows)) {
    const size_t floats = pieces_ > 1 ? weight.panels() * floats_of_pieces() : 0;
    const auto [rows, sums] =
        runtime.scratch.reserve_parts({prepared_.bytes(), floats * sizeof(float)});
    prepared_.place(rows);
    piece_sums_ = reinterpret_cast<float*>(sums);
  }

  void run() const {
    const int width = prepared_.tile_rows(), tiles = divide_up(x_.rows, width);
    const int runs = prepared_.runs();
    const int shrinks = after_.adapters ? after_.adapters->tasks() : 0;
    const int64_t floats = (x_.rows + int64_t{shrinks} * kRankTile) * x_.columns;
    runtime_.pool.run_light(tiles * runs + shrinks, floats, [&](int task) {
      if (task >= tiles * runs) return after_.adapters->shrink(task - tiles * runs);
      const int first = task / runs * width;
      for (int token = first; token < std::min(x_.rows, first + width); token++) {
        prepared_.prepare(weight_, token, task % runs, x_.row(token));
      }
    });
    if (pieces_ > 1) return multiply_in_pieces();

    const int panels = divide_up(out_.columns, kPanelRows), threads = runtime_.pool.threads();
    // With many threads and few panels, tokens are cut finer so that there are tasks to steal, and
    // down to single tiles if a thread would otherwise have nothing to do.
    const int for_balance = std::min(divide_up(4 * threads, panels), x_.rows / 32);
    const int for_all = divide_up(threads, panels);
    const int slices =
        std::min(tiles, std::max({divide_up(x_.rows, kMostTokens), for_balance, for_all}));
    const auto task = [&](int slice, int panel) {
      const int begin = tiles * slice / slices * width, end = tiles * (slice + 1) / slices * width;
      multiply(panel, begin, std::min(end, x_.rows) - begin);
    };
    weight_.memory().for_each(runtime_.pool, slices, after_.gate.has_value(), task);
  }

 private:
  size_t floats_of_pieces() const { return size_t(pieces_) * x_.rows * kPanelRows; }

  // The task that finishes a panel's last piece joins them all, which saves a fork-join.
  void multiply_in_pieces() const {
    std::vector<TaskCount> finished(weight_.panels());
    weight_.memory().for_each_piece(runtime_.pool, pieces_, [&](int piece, int panel) {
      float* sums = piece_sums_ + panel * floats_of_pieces();
      prepared_.multiply_piece(weight_, panel, piece, pieces_, x_.rows, sums);
      if (++finished[panel] < pieces_) return;
      prepared_.join_pieces(weight_, panel, after_.bias, pieces_, x_.rows, sums);
      if (after_.adapters) after_.adapters->expand(panel, 0, x_.rows, sums);
      finish(panel, 0, x_.rows, sums);
    });
  }

  void sum(int panel, int first, int tokens, float* sums, const ResultRows* results) const {
    if (after_.adapters) after_.adapters->prefetch(panel);
    prepared_.multiply(weight_, panel, after_.bias, first, tokens, sums, results);
    if (after_.adapters) after_.adapters->expand(panel, first, tokens, sums);
  }

  void multiply(int panel, int first, int tokens) const {
    alignas(kCacheLine) float sums[kMostTokens * kPanelRows], ups[kMostTokens * kPanelRows];
    const int column = panel * kPanelRows;
    const Matrix& added = after_.residual;
    const ResultRows results{
        {out_.row(first) + column, added.data ? added.row(first) + column : nullptr},
        {out_.stride, added.stride}};
    sum(panel, first, tokens, sums, after_.gate ? nullptr : &results);
    if (after_.gate) {
      sum(panel + weight_.panels() / 2, first, tokens, ups, &results);
      runtime_.kernels.activate(*after_.gate, sums, ups, tokens * kPanelRows, sums);
    }
    finish(panel, first, tokens, sums);
  }

  void finish(int panel, int first, int tokens, float* sums) const {
    const int column = panel * kPanelRows, count = std::min(kPanelRows, out_.columns - column);
    const Matrix& added = after_.residual;
    for (int t = 0; added.data && t < tokens; t++) {
      const float* residual = added.row(first + t) + column;
      for (int i = 0; i < count; i++) sums[t * kPanelRows + i] += residual[i];
    }
    if (after_.activation) {
      runtime_.kernels.activate(*after_.activation, sums, nullptr, tokens * kPanelRows, sums);
    }
    store_panel(sums, panel, first, tokens, out_);
  }

  Runtime& runtime_;
  const Matrix& x_;
  const PackedWeight& weight_;
  const AfterMatmul& after_;
  const Matrix& out_;
  PreparedRows prepared_;
  const int pieces_;
  float* piece_sums_;  // [panel][piece][token][kPanelRows]
};

}  // namespace

void linear(Runtime& runtime, const Matrix& x, const PackedWeight& weight, const AfterMatmul& after,
            const Matrix& out) {
  require_equal(x.columns, weight.columns, "matmul: the activations' width");
  require_equal(out.rows, x.rows, "matmul: the result's height");
  require_equal(out.columns, weight.rows / (after.gate ? 2 : 1), "matmul: the result's width");
  require(!after.gate || weight.rows % (2 * kPanelRows) == 0, "matmul: uneven gated halves");
  if (!after.bias.empty()) require_equal(after.bias.size(), weight.rows, "matmul: the bias's size");
  if (after.residual.data) {
    require_equal(after.residual.rows, out.rows, "matmul: the residual's height");
    require_equal(after.residual.columns, out.columns, "matmul: the residual's width");
  }
  if (after.gate && !after.residual.data && !after.activation &&
      gates_apart(runtime, weight, x.rows)) {
    const auto floats = std::make_unique_for_overwrite<float[]>(size_t(x.rows) * weight.rows);
    const Matrix both{floats.get(), x.rows, weight.rows, size_t(weight.rows)};
    Linear(runtime, x, weight, {after.bias, {}, {}, {}, after.adapters}, both).run();
    return activate(runtime, *after.gate, true, both, out);
  }
  Linear(runtime, x, weight, after, out).run();
}

void expect_linear(Runtime& runtime, const PackedWeight& weight, bool gated, int tokens) {
  const bool paired = gated && !gates_apart(runtime, weight, tokens);
  weight.memory().expect(runtime.pool, paired, paired ? 1 : pieces_of(runtime, weight, tokens));
}

}  // namespace treadle
