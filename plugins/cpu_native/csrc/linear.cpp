#include "linear.h"

namespace treadle {
namespace {

// A multiple of every tier's tile. Their prepared activations mostly fit the second-level cache.
constexpr int kMostTokens = 192;

class Linear {
 public:
  Linear(Runtime& runtime, const Matrix& x, const PackedWeight& weight, const AfterMatmul& after,
         const Matrix& out)
      : runtime_(runtime),
        kernel_(runtime.kernels.matmul.of[weight.format]),
        x_(x),
        weight_(weight),
        after_(after),
        out_(out),
        tiles_(divide_up(x.rows, kernel_.tile_tokens)),
        token_bytes_(size_t(weight.groups()) * kernel_.group_bytes),
        runs_(divide_up(weight.groups(), kRunGroups)) {
    const size_t lists = weight.format == kFormatOf<Int8Block> ? size_t(x.rows) * runs_ : 0;
    const size_t prepared_bytes = tiles_ * kernel_.tile_tokens * token_bytes_;
    char* memory = runtime.scratch.reserve<char>(lists * sizeof(Outliers) + prepared_bytes);
    outliers_ = lists ? reinterpret_cast<Outliers*>(memory) : nullptr;
    prepared_ = memory + lists * sizeof(Outliers);
  }

  void run() const {
    runtime_.pool.run(tiles_ * runs_, [&](int task) { prepare(task / runs_, task % runs_); });

    const int panels = divide_up(out_.columns, kPanelRows);
    // With many threads and few panels, tokens are cut finer so that there are tasks to steal.
    const int for_balance = std::min(divide_up(4 * runtime_.pool.threads(), panels), x_.rows / 32);
    const int slices = std::min(tiles_, std::max(divide_up(x_.rows, kMostTokens), for_balance));
    runtime_.pool.run(slices * panels, [&](int task) {
      const int slice = task / panels;
      const int begin = tiles_ * slice / slices * kernel_.tile_tokens;
      const int end = tiles_ * (slice + 1) / slices * kernel_.tile_tokens;
      multiply(task % panels, begin, std::min(end, x_.rows) - begin);
    });
  }

 private:
  void prepare(int tile, int run) const {
    const int first = run * kRunGroups, groups = std::min(kRunGroups, weight_.groups() - first);
    const int count = std::min(groups * kGroupSize, x_.columns - first * kGroupSize);
    const int width = kernel_.tile_tokens;
    char* place = prepared_ + tile * width * token_bytes_ + first * width * kernel_.group_bytes;
    for (int token = tile * width; token < std::min(x_.rows, (tile + 1) * width); token++) {
      const float* values = x_.row(token) + first * kGroupSize;
      alignas(kCacheLine) float copy[kRunGroups * kGroupSize];
      if (outliers_ || count % kGroupSize) {
        std::fill(std::copy_n(values, count, copy), copy + groups * kGroupSize, 0.f);
        if (outliers_) runtime_.kernels.take_outliers(copy, count, outliers_[token * runs_ + run]);
        values = copy;
      }
      kernel_.prepare(values, groups, place, token % width);
    }
  }

  void multiply(int panel, int first_token, int tokens) const {
    alignas(kCacheLine) float sums[kMostTokens * kPanelRows], ups[kMostTokens * kPanelRows];
    product(panel, first_token, tokens, sums);
    if (after_.gate) {
      product(panel + weight_.panels() / 2, first_token, tokens, ups);
      runtime_.kernels.activate(*after_.gate, sums, ups, tokens * kPanelRows, sums);
    }
    const int column = panel * kPanelRows, count = std::min(kPanelRows, out_.columns - column);
    for (int t = 0; t < tokens; t++) {
      float* row = sums + t * kPanelRows;
      if (after_.residual.data) add(row, after_.residual.row(first_token + t) + column, count);
      float* target = out_.row(first_token + t) + column;
      if (count == kPanelRows) {
        __builtin_memcpy(target, row, kPanelRows * sizeof(float));  // a constant size is inlined
      } else {
        std::copy_n(row, count, target);
      }
    }
  }

  void product(int panel, int first_token, int tokens, float* sums) const {
    kernel_.multiply({weight_.panel(panel), weight_.blocks, runtime_.one_stream},
                     prepared_ + first_token * token_bytes_, tokens, sums);
    for (int run = 0; outliers_ && run < runs_; run++) {
      const auto* blocks = reinterpret_cast<Int8Block*>(weight_.panel(panel)) + run * kRunGroups;
      for (int t = 0; t < tokens; t++) {
        const Outliers& taken = outliers_[(first_token + t) * runs_ + run];
        if (taken.count) runtime_.kernels.add_outliers(blocks, taken, sums + t * kPanelRows);
      }
    }
    if (const float* scales = weight_.row_scales()) {
      for (int t = 0; t < tokens; t++) scale(sums + t * kPanelRows, scales + panel * kPanelRows);
    }
    if (after_.bias.empty()) return;
    const int row = panel * kPanelRows, count = std::min(kPanelRows, weight_.rows - row);
    for (int t = 0; t < tokens; t++) add(sums + t * kPanelRows, &after_.bias[row], count);
  }

  static void scale(float* __restrict sums, const float* factors) {
    for (int i = 0; i < kPanelRows; i++) sums[i] *= factors[i];
  }

  static void add(float* __restrict sums, const float* more, int count) {
    for (int i = 0; i < count; i++) sums[i] += more[i];
  }

  Runtime& runtime_;
  const MatmulKernel& kernel_;
  const Matrix& x_;
  const PackedWeight& weight_;
  const AfterMatmul& after_;
  const Matrix& out_;
  const int tiles_;
  const size_t token_bytes_;
  const int runs_;
  Outliers* outliers_;  // [token][run], for 8-bit weights
  char* prepared_;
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
  Linear(runtime, x, weight, after, out).run();
}

}  // namespace treadle
