#include "linear.h"

namespace treadle {
namespace {

// A multiple of every tier's tile. Their prepared activations mostly fit the second-level cache.
constexpr int kMostTokens = 192;
constexpr int kGroupsPerTask = 64;

class Linear {
 public:
  Linear(Runtime& runtime, const Matrix& x, const PackedWeight& weight, const AfterMatmul& after,
         const Matrix& out)
      : runtime_(runtime),
        kernel_(runtime.kernels.matmul[int(weight.format)]),
        x_(x),
        weight_(weight),
        after_(after),
        out_(out),
        tiles_(divide_up(x.rows, kernel_.tile_tokens)),
        token_bytes_(size_t(weight.groups()) * kernel_.group_bytes),
        prepared_(runtime.scratch.reserve<char>(tiles_ * kernel_.tile_tokens * token_bytes_)) {}

  void run() const {
    const int parts = divide_up(weight_.groups(), kGroupsPerTask);
    runtime_.pool.run(tiles_ * parts, [&](int task) { prepare(task / parts, task % parts); });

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
  void prepare(int tile, int part) const {
    const int first = part * kGroupsPerTask,
              last = std::min(first + kGroupsPerTask, weight_.groups());
    const int whole = std::min(last, x_.columns / kGroupSize), width = kernel_.tile_tokens;
    for (int t = 0; t < std::min(width, x_.rows - tile * width); t++) {
      const float* row = x_.row(tile * width + t);
      const auto place = [&](int group) {
        return prepared_ + tile * width * token_bytes_ + (group * width + t) * kernel_.group_bytes;
      };
      kernel_.prepare(row + first * kGroupSize, whole - first, place(first));
      if (whole < last) {
        float padded[kGroupSize] = {};
        std::copy(row + whole * kGroupSize, row + x_.columns, padded);
        kernel_.prepare(padded, 1, place(whole));
      }
    }
  }

  void multiply(int panel, int first_token, int tokens) const {
    alignas(kCacheLine) float sums[kMostTokens * kPanelRows], ups[kMostTokens * kPanelRows];
    product(panel, first_token, tokens, sums);
    if (after_.gated_silu) {
      product(panel + weight_.panels() / 2, first_token, tokens, ups);
      runtime_.kernels.gated_silu(sums, ups, tokens * kPanelRows, sums);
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
    kernel_.multiply(weight_.panel(panel), weight_.groups(), prepared_ + first_token * token_bytes_,
                     tokens, sums);
    if (after_.bias.empty()) return;
    const int row = panel * kPanelRows, count = std::min(kPanelRows, weight_.rows - row);
    for (int t = 0; t < tokens; t++) add(sums + t * kPanelRows, &after_.bias[row], count);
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
  char* const prepared_;
};

}  // namespace

void linear(Runtime& runtime, const Matrix& x, const PackedWeight& weight, const AfterMatmul& after,
            const Matrix& out) {
  require_equal(x.columns, weight.columns, "matmul: the activations' width");
  require_equal(out.rows, x.rows, "matmul: the result's height");
  require_equal(out.columns, weight.rows / (after.gated_silu ? 2 : 1),
                "matmul: the result's width");
  require(!after.gated_silu || weight.rows % (2 * kPanelRows) == 0, "matmul: uneven gated halves");
  if (!after.bias.empty()) require_equal(after.bias.size(), weight.rows, "matmul: the bias's size");
  if (after.residual.data) {
    require_equal(after.residual.rows, out.rows, "matmul: the residual's height");
    require_equal(after.residual.columns, out.columns, "matmul: the residual's width");
  }
  Linear(runtime, x, weight, after, out).run();
}

}  // namespace treadle
