// Activations in the form that one format's matmul reads, and their product with a panel.
#pragma once

#include "packed_weight.h"

namespace treadle {

// The most rows in one product. A multiple of every tier's tile, and mostly fits the second-level
// cache once prepared.
constexpr int kMostTokens = 192;

// Serves every weight with the format and width of `like`. Rows are grouped in tiles, and columns
// in runs, which different threads may prepare.
class PreparedRows {
 public:
  PreparedRows(const Runtime&, const PackedWeight& like, int rows);

  // The caller lends this much memory, aligned to a cache line, before any row is prepared.
  size_t bytes() const;
  void place(char* memory);

  int tile_rows() const { return kernel_.tile_tokens; }
  int runs() const { return runs_; }

  // `x` is the whole row. A rotated weight has column scales of its own, and its row is one run.
  void prepare(const PackedWeight&, int row, int run, const float* x) const;
  // For a rotated format, this is much faster than preparing the same activations again.
  void copy_rotated(int row, const PreparedRows& source, int source_row) const;

  // Sets sums[rows][kPanelRows], which is aligned and has room for whole tiles. `first` starts one.
  void multiply(const PackedWeight&, int panel, std::span<const float> bias, int first, int rows,
                float* sums, const ResultRows* = nullptr) const;

  // For a rotated format, `multiply` of all the rows in two steps. A panel is cut into pieces along
  // its columns, whose sums are integers, so that their total does not depend on the cuts. `sums`
  // is [pieces][rows][kPanelRows], and the result takes the place of the first piece's.
  void multiply_piece(const PackedWeight&, int panel, int piece, int pieces, int rows,
                      float* sums) const;
  void join_pieces(const PackedWeight&, int panel, std::span<const float> bias, int pieces,
                   int rows, float* sums) const;

 private:
  Panel panel_of(const PackedWeight&, int panel, const ResultRows* = nullptr) const;
  void scale(const PackedWeight&, int panel, std::span<const float> bias, int rows,
             float* sums) const;
  char* tile_of(int row) const { return data_ + (row - row % tile_rows()) * row_bytes_; }

  const Runtime& runtime_;
  const MatmulKernel& kernel_;
  const int rows_, columns_, groups_, runs_;
  const size_t row_bytes_, lists_;
  Outliers* outliers_ = nullptr;  // [row][run], for 8-bit weights
  char* data_ = nullptr;
};

// Copies one panel's sums into rows of `out`, from `first` on.
void store_panel(const float* sums, int panel, int first, int rows, const Matrix& out);

}  // namespace treadle
