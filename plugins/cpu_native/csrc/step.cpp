#include "step.h"

namespace treadle {

Matrix Frame::operator[](const Value& value) const {
  if (value.buffer == kLogits) return logits;
  return {buffers[value.buffer] + value.offset, rows(value.selected), value.columns,
          size_t(value.stride)};
}

const Pages& Frame::pages(int group) const {
  require_below({&group, 1}, groups.size(), "the cache group");
  return groups[group];
}

void Step::append(const std::vector<Value>& values, Op op) {
  for (const Value& value : values) {
    if (value.buffer == kLogits) continue;
    require(value.buffer >= 0 && value.offset >= 0 && value.columns > 0 &&
                value.columns <= int64_t{value.stride} - value.offset &&
                value.stride <= kLongestSide,
            "a value must lie within its buffer");
    require(value.buffer < kMostBuffers, "a step has too many buffers");
    if (value.buffer >= int(buffers_.size())) buffers_.resize(value.buffer + 1);
    int& widest = buffers_[value.buffer].widest[value.selected];
    widest = std::max(widest, value.stride);
  }
  ops_.push_back(std::move(op));
}

void Step::run(Frame frame) {
  for (Buffer& buffer : buffers_) {
    const size_t floats = std::max(size_t(buffer.widest[false]) * frame.rows(false),
                                   size_t(buffer.widest[true]) * frame.rows(true));
    frame.buffers.push_back(
        buffer.memory.reserve<float>(std::max<size_t>(floats, buffer.widest[true])));
  }
  for (const Op& op : ops_) op(frame);
}

}  // namespace treadle
