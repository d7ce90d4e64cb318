#include "routing.h"

#include <cmath>
#include <numeric>

namespace treadle {
namespace {

void score(const KernelTable& kernels, const Router& router, const float* logits, int count,
           float* scores) {
  if (router.by_sigmoid)
    return kernels.activate(Function::kSigmoid, logits, nullptr, count, scores);
  kernels.weigh_logits(logits, count, *std::max_element(logits, logits + count), 1, scores);
  const float total = std::accumulate(scores, scores + count, 0.);
  for (int i = 0; i < count; i++) scores[i] /= total;
}

// Sets the numbers of the highest scores, in ascending order. `ranks` is room for top_k.
void choose(const Router& router, const float* scores, int count, float* numbers, float* ranks) {
  for (int expert = 0; expert < count; expert++) {
    float rank = router.bias.empty() ? scores[expert] : scores[expert] + router.bias[expert];
    if (std::isnan(rank)) rank = INFINITY;  // so that it is chosen, and shows in the result
    if (expert >= router.top_k && rank <= ranks[router.top_k - 1]) continue;
    int place = std::min(expert, router.top_k - 1);
    for (; place > 0 && ranks[place - 1] < rank; place--) {
      ranks[place] = ranks[place - 1];
      numbers[place] = numbers[place - 1];
    }
    ranks[place] = rank;
    numbers[place] = expert;
  }
  std::sort(numbers, numbers + router.top_k);
}

}  // namespace

void route(Runtime& runtime, const Router& router, const Matrix& logits, const Matrix& out) {
  const int count = logits.columns, top_k = router.top_k;
  require(count <= 1 << 24, "route: there are more experts than float32 can number");
  require(0 < top_k && top_k <= count, "route: top_k must be from 1 to the number of experts");
  for (const Floats* each : {&router.bias, &router.scales}) {
    if (!each->empty()) require_equal(each->size(), count, "route: the size of a vector");
  }
  require_shape(out, logits.rows, 2 * top_k, "route: a side of the result");
  float* all_scores = runtime.scratch.reserve<float>(size_t(logits.rows) * count);
  for_each_row(runtime, logits.rows, 4 * count, [&](int row) {
    float *scores = all_scores + size_t(row) * count, *numbers = out.row(row);
    float* shares = numbers + top_k;
    score(runtime.kernels, router, logits.row(row), count, scores);
    choose(router, scores, count, numbers, shares);
    for (int i = 0; i < top_k; i++) shares[i] = scores[int(numbers[i])];
    const float total = std::accumulate(shares, shares + top_k, 0.f) + router.epsilon;
    for (int i = 0; i < top_k; i++) {
      if (router.normalize) shares[i] /= total;
      if (!router.scales.empty()) shares[i] *= router.scales[int(numbers[i])];
    }
  });
}

}  // namespace treadle
