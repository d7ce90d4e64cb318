#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

namespace treadle {
namespace {

using Floats = std::span<const float>;

float kth_largest(std::vector<float> values, int k) {
  std::ranges::nth_element(values, values.begin() + k - 1, std::greater{});
  return values[k - 1];
}

Floats run_of(Floats values, size_t run) {
  const size_t first = run * kLogitRun;
  return values.subspan(first, std::min<size_t>(kLogitRun, values.size() - first));
}

// The tokens whose logits reach `floor`, in order of id. Most runs are skipped by their maximum.
void gather(Floats logits, Floats maxima, float floor, std::vector<int>& ids,
            std::vector<float>& values) {
  ids.clear();
  values.clear();
  for (size_t run = 0; run < maxima.size(); run++) {
    if (maxima[run] < floor) continue;
    for (const float& logit : run_of(logits, run)) {
      if (logit < floor) continue;
      ids.push_back(&logit - logits.data());
      values.push_back(logit);
    }
  }
}

// The least weight among the heaviest that hold `share` of the total. A histogram finds its
// neighbourhood, and only that is sorted.
float nucleus_cutoff(Floats weights, float share) {
  const auto bucket_of = [](float weight) { return std::bit_cast<uint32_t>(weight) >> 19; };
  std::vector<double> masses(bucket_of(1) + 1);
  for (const float weight : weights) masses[bucket_of(weight)] += weight;
  double missing = share * std::reduce(masses.begin(), masses.end());
  uint32_t bucket = bucket_of(1);
  for (; bucket > 0 && masses[bucket] < missing; bucket--) missing -= masses[bucket];
  std::vector<float> near;
  std::ranges::copy_if(weights, std::back_inserter(near),
                       [&](float weight) { return bucket_of(weight) == bucket; });
  std::ranges::sort(near, std::greater{});
  for (const float weight : near) {
    if ((missing -= weight) <= 0) return weight;
  }
  return near.empty() ? 0 : near.back();
}

float mass_from(Floats run, float cutoff) {
  float lanes[8] = {};
  size_t i = 0;
  for (; i + 8 <= run.size(); i += 8) {
    for (int lane = 0; lane < 8; lane++) lanes[lane] += run[i + lane] < cutoff ? 0 : run[i + lane];
  }
  for (; i < run.size(); i++) lanes[0] += run[i] < cutoff ? 0 : run[i];
  return std::reduce(lanes, lanes + 8);
}

// The index at which `uniform` of the weights that reach `cutoff` is passed.
int pick(Floats weights, float cutoff, double uniform) {
  std::vector<double> before{0};
  for (size_t run = 0; run * kLogitRun < weights.size(); run++) {
    before.push_back(before.back() + mass_from(run_of(weights, run), cutoff));
  }
  const double target = std::clamp(uniform * before.back(), 0., std::nextafter(before.back(), 0));
  const size_t run =
      std::upper_bound(before.begin(), before.end() - 1, target) - before.begin() - 1;
  double passed = before[run];
  int chosen = -1;
  for (const float& weight : run_of(weights, run)) {
    if (weight < cutoff || weight == 0) continue;
    chosen = &weight - weights.data();
    if ((passed += weight) > target) break;
  }
  return chosen;
}

}  // namespace

int draw_token(const KernelTable& kernels, Floats logits, const Draw& draw) {
  const int count = logits.size();
  std::vector<float> maxima((count + kLogitRun - 1) / kLogitRun);
  if (count == 0 || !kernels.run_maxima(logits.data(), count, maxima.data())) return -1;
  const float top = std::ranges::max(maxima);
  if (!std::isfinite(top)) return -1;

  thread_local std::vector<int> ids;
  thread_local std::vector<float> values, weights;
  if (!(draw.temperature > 0)) {
    gather(logits, maxima, top, ids, values);
    return ids[0];
  }

  float floor = -INFINITY;
  if (draw.min_p > 0) floor = std::min(top, top + draw.temperature * std::log(draw.min_p));
  if (0 < draw.top_k && draw.top_k < count) {
    // At least k logits reach the k-th largest maximum, so nothing below it can be among them.
    if (draw.top_k <= int(maxima.size())) floor = std::max(floor, kth_largest(maxima, draw.top_k));
    gather(logits, maxima, floor, ids, values);
    if (draw.top_k < int(values.size())) floor = kth_largest(values, draw.top_k);
  }
  const bool narrowed = floor > -INFINITY;
  if (narrowed) gather(logits, maxima, floor, ids, values);
  const Floats candidates = narrowed ? Floats(values) : logits;

  // An infinite temperature would turn a banned token's weight into NaN.
  const float temperature = std::min(draw.temperature, FLT_MAX);
  weights.resize(candidates.size());
  kernels.weigh_logits(candidates.data(), candidates.size(), top, temperature, weights.data());
  const float cutoff = draw.top_p < 1 ? nucleus_cutoff(weights, draw.top_p) : 0;
  const int index = pick(weights, cutoff, draw.uniform);
  return narrowed && index >= 0 ? ids[index] : index;
}

}  // namespace treadle
