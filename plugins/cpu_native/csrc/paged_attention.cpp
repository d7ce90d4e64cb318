#include "paged_attention.h"

#include <cfloat>

namespace treadle {
namespace {

// Enough rows to reuse a segment of the cache several times while it is near the core.
constexpr int kMostRows = 48, kFewestRows = 12;

// Some of a sequence's queries on one key head. Its rows count (token, query head) pairs.
struct Bundle {
  int sequence, head, first_row, rows;
  int first_segment, segments;
  bool decoding;
  size_t partials = 0;  // where its segments' results go, if it is split between threads
};

struct Task {
  int bundle;
  int segment;  // or -1 for all of them
};

class PagedAttention {
 public:
  PagedAttention(Runtime& runtime, const KvCache& cache, const AttentionSettings& settings,
                 const Sequences& sequences, const Matrix& queries, const Matrix& out)
      : runtime_(runtime),
        cache_(cache),
        kernel_(cache.kernel(runtime)),
        settings_(settings),
        sequences_(sequences),
        queries_(queries),
        out_(out),
        size_(cache.layout.head_size),
        group_(queries.columns / size_ / cache.heads),
        stride_(cache.layout.padded_size + kPartialExtra),
        window_(settings.window > 0 ? settings.window : INT32_MAX) {}

  void run() {
    make_bundles();
    make_tasks();
    // The task that finishes a split bundle's last segment merges them all, which saves a
    // fork-join.
    std::vector<TaskCount> finished(bundles_.size());
    runtime_.pool.run(tasks_.size(), [&](int index) {
      const Task& task = tasks_[index];
      const Bundle& bundle = bundles_[task.bundle];
      attend(task);
      if (task.segment >= 0 && ++finished[task.bundle] == bundle.segments) {
        merge(bundle, [&](int segment) { return partials_of(bundle, segment); });
      }
    });
  }

 private:
  int token_of(int sequence, int row) const { return sequences_.starts[sequence] + row / group_; }

  int last_seen(int token) const {
    const Matrix& ahead = settings_.ahead;
    return sequences_.positions[token] + (ahead.columns ? int(*ahead.row(token)) : 0);
  }

  size_t column_of(const Bundle& bundle, int row) const {
    return (bundle.head * group_ + row % group_) * size_;
  }

  float* partials_of(const Bundle& bundle, int segment) const {
    return partials_ + bundle.partials + size_t(segment) * bundle.rows * stride_;
  }

  void make_bundles() {
    const int all_rows = queries_.rows * group_ * cache_.heads;
    const int fair_rows = all_rows / (4 * runtime_.pool.threads()) / kFewestRows * kFewestRows;
    for (int sequence = 0; sequence + 1 < int(sequences_.starts.size()); sequence++) {
      const int rows = (sequences_.starts[sequence + 1] - sequences_.starts[sequence]) * group_;
      const bool decoding = rows <= kMostRows;
      const int step = decoding ? rows : std::clamp(fair_rows, kFewestRows, kMostRows);
      for (int head = 0; head < cache_.heads; head++) {
        for (int row = 0; row < rows; row += step) {
          const int count = std::min(step, rows - row);
          const int first = sequences_.positions[token_of(sequence, row)];
          const int last = last_seen(token_of(sequence, row + count - 1));
          const int first_segment = std::max(0, first + 1 - window_) / kSegmentKeys;
          bundles_.push_back({sequence, head, row, count, first_segment,
                              last / kSegmentKeys + 1 - first_segment, decoding});
        }
      }
    }
  }

  // A long context that would hold up the other threads is split into its segments.
  void make_tasks() {
    const int64_t threads = runtime_.pool.threads();
    int64_t work = 0;
    for (const Bundle& bundle : bundles_) work += bundle.rows * bundle.segments;
    size_t floats = 0;
    for (int index = 0; index < int(bundles_.size()); index++) {
      Bundle& bundle = bundles_[index];
      const bool large = 4 * threads * bundle.rows * bundle.segments > work;
      if (threads > 1 && bundle.decoding && bundle.segments > 1 && large) {
        bundle.partials = floats;
        floats += size_t(bundle.segments) * bundle.rows * stride_;
        for (int segment = 0; segment < bundle.segments; segment++)
          tasks_.push_back({index, segment});
      } else {
        tasks_.push_back({index, -1});
      }
    }
    partials_ = runtime_.scratch.reserve<float>(floats);
  }

  void attend(const Task& task) const {
    const Bundle& bundle = bundles_[task.bundle];
    alignas(kCacheLine) float scaled[kMostRows * kQueryStride];
    int positions[kMostRows], lasts[kMostRows];
    for (int r = 0; r < bundle.rows; r++) {
      const int row = bundle.first_row + r, token = token_of(bundle.sequence, row);
      const float* query = queries_.row(token) + column_of(bundle, row);
      const float scale = settings_.scale;
      for (int i = 0; i < size_; i++) scaled[r * kQueryStride + i] = query[i] * scale;
      if (kernel_.round_query) kernel_.round_query(cache_.layout, scaled + r * kQueryStride);
      positions[r] = sequences_.positions[token];
      lasts[r] = last_seen(token);
    }
    const QueryRows rows{scaled,
                         positions,
                         bundle.rows,
                         window_,
                         settings_.soft_cap,
                         cache_.layout,
                         cache_.head(settings_.layer, 0, bundle.head),
                         cache_.block_stride(),
                         &sequences_.block_tables[bundle.sequence * sequences_.table_width],
                         lasts};
    const auto attend_to = [&](int segment, float* partials) {
      kernel_.attend(rows, bundle.first_segment + segment, partials);
      return partials;
    };
    if (task.segment >= 0) {
      attend_to(task.segment, partials_of(bundle, task.segment));
    } else {
      alignas(kCacheLine) float partials[kMostRows * (kMaxHeadSize + kPartialExtra)];
      merge(bundle, [&](int segment) { return attend_to(segment, partials); });
    }
  }

  template <class Partials>
  void merge(const Bundle& bundle, const Partials& partials_for) const {
    const int padded = cache_.layout.padded_size;
    alignas(kCacheLine) float totals[kMostRows * (kMaxHeadSize + kPartialExtra)];
    std::fill_n(totals, bundle.rows * stride_, 0.f);
    for (int r = 0; r < bundle.rows; r++) {
      // A sink is a key that comes before all the others, and has a value of zeros.
      const bool has_sink = !settings_.sinks.empty();
      const size_t head = column_of(bundle, bundle.first_row + r) / size_;
      totals[r * stride_ + padded] = has_sink ? settings_.sinks[head] : -FLT_MAX;
      totals[r * stride_ + padded + 1] = has_sink;
    }
    for (int segment = 0; segment < bundle.segments; segment++) {
      runtime_.kernels.merge_partials(totals, partials_for(segment), bundle.rows, padded);
    }
    for (int r = 0; r < bundle.rows; r++) {
      const int row = bundle.first_row + r;
      float* result = out_.row(token_of(bundle.sequence, row)) + column_of(bundle, row);
      if (kernel_.restore) kernel_.restore(cache_.layout, totals + r * stride_);
      const float factor = 1 / totals[r * stride_ + padded + 1];
      for (int i = 0; i < size_; i++) result[i] = totals[r * stride_ + i] * factor;
    }
  }

  Runtime& runtime_;
  const KvCache& cache_;
  const CacheKernel& kernel_;
  const AttentionSettings& settings_;
  const Sequences& sequences_;
  const Matrix& queries_;
  const Matrix& out_;
  const int size_, group_, stride_, window_;
  std::vector<Bundle> bundles_;
  std::vector<Task> tasks_;
  float* partials_ = nullptr;
};

void check_sequences(const Sequences& sequences, const KvCache& cache, int tokens) {
  const auto& [positions, starts, tables, width] = sequences;
  require_equal(positions.size(), tokens, "attention: the number of positions");
  require_starts(starts, tokens);
  require_equal(tables.size(), (starts.size() - 1) * width, "attention: the block tables' size");
  require_below(positions, int64_t{width} * kBlockTokens, "attention: positions");
  for (size_t sequence = 0; sequence + 1 < starts.size(); sequence++) {
    const Indexes own =
        positions.subspan(starts[sequence], starts[sequence + 1] - starts[sequence]);
    if (own.empty()) continue;
    require(std::ranges::is_sorted(own), "attention: a sequence's positions must rise");
    require_below(tables.subspan(sequence * width, own.back() / kBlockTokens + 1), cache.blocks,
                  "attention: block numbers");
  }
}

void check_ahead(const Matrix& ahead, const Sequences& sequences) {
  const auto& [positions, starts, tables, width] = sequences;
  require_shape(ahead, positions.size(), 1, "attention: a side of the look-ahead");
  for (size_t sequence = 0; sequence + 1 < starts.size(); sequence++) {
    double before = 0;
    for (int token = starts[sequence]; token < starts[sequence + 1]; token++) {
      const double last = positions[token] + double(*ahead.row(token));
      require(last >= std::max<double>(before, positions[token]) &&
                  last <= positions[starts[sequence + 1] - 1],
              "attention: the look-ahead must not fall back, or pass the batch's last token");
      before = last;
    }
  }
}

}  // namespace

void paged_attention(Runtime& runtime, const KvCache& cache, const AttentionSettings& settings,
                     const Sequences& sequences, const Matrix& queries, const Matrix& out) {
  require_below({&settings.layer, 1}, cache.layers, "attention: the layer");
  require(settings.window >= 0, "attention: the window cannot be negative");
  require(settings.soft_cap >= 0, "attention: the soft cap cannot be negative");
  require(queries.columns > 0 && queries.columns % (cache.heads * cache.layout.head_size) == 0,
          "attention: the queries' width must be a multiple of the keys'");
  if (!settings.sinks.empty()) {
    require_equal(settings.sinks.size(), queries.columns / cache.layout.head_size,
                  "attention: the number of sinks");
  }
  require_equal(out.rows, queries.rows, "attention: the result's height");
  require_equal(out.columns, queries.columns, "attention: the result's width");
  check_sequences(sequences, cache, queries.rows);
  if (settings.ahead.columns) check_ahead(settings.ahead, sequences);
  PagedAttention(runtime, cache, settings, sequences, queries, out).run();
}

}  // namespace treadle
