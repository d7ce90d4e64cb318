#include "small_ops.h"

#include <cmath>

namespace treadle {
namespace {

void require_shape(const Matrix& matrix, int rows, int columns, const char* what) {
  require_equal(matrix.rows, rows, what);
  require_equal(matrix.columns, columns, what);
}

}  // namespace

void rms_norm(Runtime& runtime, const Matrix& x, std::span<const float> weight, float epsilon,
              const Matrix& out) {
  require_equal(weight.size(), x.columns, "norm: the weight's size");
  require_shape(out, x.rows, x.columns, "norm: a side of the result");
  for_each_row(runtime, x.rows, x.columns, [&](int row) {
    runtime.kernels.rms_norm(x.row(row), weight.data(), epsilon, x.columns, out.row(row));
  });
}

void rotary_table(Runtime& runtime, Indexes positions, std::span<const float> frequencies,
                  const Matrix& out) {
  const int half = frequencies.size();
  require_shape(out, positions.size(), 2 * half, "rotary: a side of the table");
  for_each_row(runtime, out.rows, 8 * out.columns, [&](int row) {
    for (int i = 0; i < half; i++) {
      const float angle = positions[row] * frequencies[i];
      out.row(row)[i] = std::cos(angle);
      out.row(row)[half + i] = std::sin(angle);
    }
  });
}

void rotary(Runtime& runtime, const Matrix& x, const Matrix& table, const Matrix& out) {
  const int half = table.columns / 2;
  require(half > 0 && x.columns % (2 * half) == 0, "rotary: the input must be whole heads");
  require_equal(table.rows, x.rows, "rotary: the table's height");
  require_shape(out, x.rows, x.columns, "rotary: a side of the result");
  for_each_row(runtime, x.rows, x.columns, [&](int row) {
    for (int head = 0; head < x.columns; head += 2 * half) {
      runtime.kernels.rotate(x.row(row) + head, table.row(row), table.row(row) + half, half,
                             out.row(row) + head);
    }
  });
}

void gated_silu(Runtime& runtime, const Matrix& x, const Matrix& out) {
  require_shape(x, out.rows, 2 * out.columns, "gated SiLU: a side of the input");
  for_each_row(runtime, x.rows, x.columns, [&](int row) {
    runtime.kernels.gated_silu(x.row(row), x.row(row) + out.columns, out.columns, out.row(row));
  });
}

void add(Runtime& runtime, const Matrix& a, const Matrix& b, const Matrix& out) {
  require_shape(a, out.rows, out.columns, "add: a side of the first input");
  require_shape(b, out.rows, out.columns, "add: a side of the second input");
  for_each_row(runtime, out.rows, out.columns, [&](int row) {
    std::transform(a.row(row), a.row(row) + a.columns, b.row(row), out.row(row), std::plus{});
  });
}

void select_rows(Runtime& runtime, const Matrix& x, Indexes rows, const Matrix& out) {
  require_below(rows, x.rows, "logit rows");
  require_shape(out, rows.size(), x.columns, "select: a side of the result");
  for_each_row(runtime, out.rows, out.columns,
               [&](int row) { std::copy_n(x.row(rows[row]), x.columns, out.row(row)); });
}

}  // namespace treadle
