// A weight repacked into panels.
#pragma once

#include "runtime.h"

namespace treadle {

class PackedWeight {
 public:
  // `codes` is [rows][columns] in the format's canonical type, and `scales` is float16
  // [rows][groups], or null for the formats without.
  PackedWeight(Runtime&, Format, int rows, int columns, const void* codes, const uint16_t* scales);

  const Format format;
  const int rows, columns;

  int groups() const { return divide_up(columns, kGroupSize); }
  int panels() const { return divide_up(rows, kPanelRows); }
  char* panel(int index) const { return data_.get() + index * panel_bytes_; }

  // The embedding lookup, of row index + offset. `what` names the indexes in an error.
  void read_rows(Runtime&, Indexes, const Matrix& out, const char* what = "token ids",
                 int offset = 0) const;

 private:
  size_t panel_bytes_;
  Bytes data_;
};

}  // namespace treadle
