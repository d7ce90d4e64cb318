// A whole model step as a list of ops, built once and run in one call.
#pragma once

#include <functional>

#include "linear.h"
#include "paged_attention.h"
#include "recurrent.h"
#include "work.h"

namespace treadle {

// Some columns of a buffer. It has a row for each token, or, once selected, for each row of logits.
struct Value {
  int buffer;  // kLogits is the caller's
  int stride, offset, columns;
  bool selected;
};

constexpr int kLogits = -1;
constexpr int kMostBuffers = 1 << 16;

// Where the batch lies in one group's cache.
struct Pages {
  Indexes slots;
  Sequences sequences;
};

// What an op sees while the step runs.
struct Frame {
  Runtime& runtime;
  Indexes tokens, positions, logit_rows;
  std::vector<Pages> groups;
  States states;
  Matrix logits;
  Indexes starts = {}, token_types = {};
  std::vector<Matrix> inputs = {};
  std::vector<float*> buffers = {};
  std::vector<AdapterRows> adapters[2] = {};  // for all tokens, and for selected rows

  int rows(bool selected) const { return selected ? logit_rows.size() : tokens.size(); }
  Matrix operator[](const Value&) const;
  const Pages& pages(int group) const;
};

struct OpProfile {
  double seconds;
  Work work;
  ThreadPool::Counts counts;
};

class Step {
 public:
  using Op = std::function<void(const Frame&)>;
  using Meter = std::function<Work(const Frame&)>;

  // `values` are all that the op reads or writes.
  void append(const std::vector<Value>& values, Op op);
  // Says how to count the last op's work. Only a profile calls it, after the op has run.
  void meter(Meter meter) { ops_.back().meter = std::move(meter); }
  // Says that the last op is a matmul. `expect` runs ahead of the one before it, so that its weight
  // is prefetched as that one ends.
  void multiplies(Op expect);

  int size() const { return ops_.size(); }
  // If there is a `profile`, it gains an item for each op.
  void run(Frame frame, std::vector<OpProfile>* profile = nullptr);

 private:
  struct Buffer {
    int widest[2] = {};  // for all tokens, and for selected rows
  };

  struct Entry {
    Op op;
    Meter meter = {};
    Op announce_next = {};
  };

  std::vector<Entry> ops_;
  int last_matmul_ = 0;
  std::vector<Buffer> buffers_;
};

}  // namespace treadle
