#include "prepared_rows.h"

#include <cstring>

namespace treadle {

PreparedRows::PreparedRows(const Runtime& runtime, const PackedWeight& like, int rows)
    : runtime_(runtime),
      kernel_(runtime.kernels.matmul.of[like.format]),
      rows_(round_up(rows, kernel_.tile_tokens)),
      columns_(like.columns),
      groups_(like.groups),
      runs_(kernel_.prepare_rotated ? 1 : divide_up(groups_, kRunGroups)),
      row_bytes_(size_t(groups_) * kernel_.group_bytes +
                 (kernel_.prepare_rotated ? kCacheLine : 0)),
      lists_(like.format == kFormatOf<Int8Block> ? size_t(rows) * runs_ : 0) {}

size_t PreparedRows::bytes() const { return lists_ * sizeof(Outliers) + rows_ * row_bytes_; }

void PreparedRows::place(char* memory) {
  outliers_ = lists_ ? reinterpret_cast<Outliers*>(memory) : nullptr;
  data_ = memory + lists_ * sizeof(Outliers);
}

void PreparedRows::prepare(const PackedWeight& weight, int row, int run, const float* x) const {
  const int width = tile_rows(), within = row % width;
  if (kernel_.prepare_rotated) {
    return kernel_.prepare_rotated(x, weight.column_scales(), columns_, tile_of(row), within);
  }
  const int first = run * kRunGroups, groups = std::min(kRunGroups, groups_ - first);
  const int count = std::min(groups * kGroupSize, columns_ - first * kGroupSize);
  const float* values = x + first * kGroupSize;
  alignas(kCacheLine) float copy[kRunGroups * kGroupSize];
  if (outliers_ || count < groups * kGroupSize) {
    std::fill(std::copy_n(values, count, copy), copy + groups * kGroupSize, 0.f);
    if (outliers_) runtime_.kernels.take_outliers(copy, count, outliers_[row * runs_ + run]);
    values = copy;
  }
  kernel_.prepare(values, groups, tile_of(row) + first * width * kernel_.group_bytes, within);
}

void PreparedRows::copy_rotated(int row, const PreparedRows& source, int source_row) const {
  const int width = tile_rows();
  char* to = tile_of(row) + row % width * kCacheLine;
  const char* from = source.tile_of(source_row) + source_row % width * kCacheLine;
  for (size_t at = 0; at < row_bytes_ * width; at += width * kCacheLine) {
    __builtin_memcpy(to + at, from + at, kCacheLine);
  }
}

Panel PreparedRows::panel_of(const PackedWeight& weight, int panel,
                             const ResultRows* results) const {
  Tuning tuning = runtime_.tuning;
  // Two streams start a whole window ahead, which in a short run is another thread's to read.
  if (weight.memory().has_short_runs(runtime_.pool)) tuning.streaming = Streaming::kOneStream;
  return {weight.panel(panel), weight.blocks, tuning, weight.patterns(), results};
}

void PreparedRows::multiply(const PackedWeight& weight, int panel, std::span<const float> bias,
                            int first, int rows, float* sums, const ResultRows* results) const {
  const float* scales = weight.row_scales();
  for (int i = 0; scales && i < 2; i++)
    __builtin_prefetch(scales + (2 * panel + i) * kPanelRows / 2);
  kernel_.multiply(panel_of(weight, panel, results), data_ + first * row_bytes_, rows, sums);
  for (int run = 0; outliers_ && run < runs_; run++) {
    const auto* blocks = reinterpret_cast<Int8Block*>(weight.panel(panel)) + run * kRunGroups;
    for (int t = 0; t < rows; t++) {
      const Outliers& taken = outliers_[(first + t) * runs_ + run];
      if (taken.count) runtime_.kernels.add_outliers(blocks, taken, sums + t * kPanelRows);
    }
  }
  scale(weight, panel, bias, rows, sums);
}

void PreparedRows::multiply_piece(const PackedWeight& weight, int panel, int piece, int pieces,
                                  int rows, float* sums) const {
  const int first = weight.blocks * piece / pieces, end = weight.blocks * (piece + 1) / pieces;
  kernel_.sum_blocks(panel_of(weight, panel), first, end - first, data_, rows,
                     sums + piece * rows * kPanelRows);
}

void PreparedRows::join_pieces(const PackedWeight& weight, int panel, std::span<const float> bias,
                               int pieces, int rows, float* sums) const {
  const int count = rows * kPanelRows;
  for (int i = 0; i < count; i += kPanelRows) {
    uint32_t totals[kPanelRows]{}, added[kPanelRows];
    for (int piece = 0; piece < pieces; piece++) {
      std::memcpy(added, sums + piece * count + i, sizeof added);
      for (int row = 0; row < kPanelRows; row++) totals[row] += added[row];
    }
    std::memcpy(sums + i, totals, sizeof totals);
  }
  kernel_.scale_sums(panel_of(weight, panel), data_, rows, sums);
  scale(weight, panel, bias, rows, sums);
}

void PreparedRows::scale(const PackedWeight& weight, int panel, std::span<const float> bias,
                         int rows, float* sums) const {
  const int column = panel * kPanelRows, count = std::min(kPanelRows, weight.rows - column);
  const float* scales = weight.row_scales() ? weight.row_scales() + column : nullptr;
  if (bias.empty()) {
    if (scales) runtime_.kernels.scale_panel(scales, nullptr, rows, sums);
    return;
  }
  float padded[kPanelRows]{};
  std::copy_n(&bias[column], count, padded);
  runtime_.kernels.scale_panel(scales, padded, rows, sums);
}

void store_panel(const float* sums, int panel, int first, int rows, const Matrix& out) {
  const int column = panel * kPanelRows, count = std::min(kPanelRows, out.columns - column);
  for (int t = 0; t < rows; t++, sums += kPanelRows) {
    float* target = out.row(first + t) + column;
    if (count == kPanelRows) {
      __builtin_memcpy(target, sums, kPanelRows * sizeof(float));  // a constant size is inlined
    } else {
      std::copy_n(sums, count, target);
    }
  }
}

}  // namespace treadle
