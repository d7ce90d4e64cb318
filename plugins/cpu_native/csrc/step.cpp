#include "step.h"

#include "peaks.h"

namespace treadle {
namespace {

OpProfile timed(const Step::Op& op, const Step::Meter& meter, const Frame& frame) {
  const ThreadPool::Counts before = frame.runtime.pool.counts();
  const double seconds = seconds_for([&] { op(frame); });
  const ThreadPool::Counts after = frame.runtime.pool.counts();
  return {seconds,
          meter ? meter(frame) : Work{},
          {after.fork_joins - before.fork_joins, after.tasks - before.tasks}};
}

}  // namespace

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
  ops_.push_back({std::move(op)});
}

void Step::multiplies(Op expect) {
  ops_[last_matmul_].announce_next = std::move(expect);
  last_matmul_ = size() - 1;
}

void Step::run(Frame frame, std::vector<OpProfile>* profile) {
  std::vector<Scratch>& memories = frame.runtime.buffers;
  if (memories.size() < buffers_.size()) memories.resize(buffers_.size());
  for (const Buffer& buffer : buffers_) {
    Scratch& memory = memories[frame.buffers.size()];
    const size_t floats = std::max(size_t(buffer.widest[false]) * frame.rows(false),
                                   size_t(buffer.widest[true]) * frame.rows(true));
    frame.buffers.push_back(memory.reserve<float>(std::max<size_t>(floats, buffer.widest[true])));
  }
  for (const auto& [op, meter, announce_next] : ops_) {
    if (announce_next) announce_next(frame);
    if (profile) {
      profile->push_back(timed(op, meter, frame));
    } else {
      op(frame);
    }
  }
}

}  // namespace treadle
