// A layer's experts over all threads, as treadle.backend.Experts defines them.
#pragma once

#include <optional>

#include "packed_weight.h"

namespace treadle {

// The same matrix of each expert. They share a shape and a format.
struct ExpertMatrices {
  ExpertMatrices(std::vector<PackedWeight> weights, std::vector<Floats> biases);

  std::vector<PackedWeight> weights;
  std::vector<Floats> biases;  // each is empty if there are none
};

struct ExpertGate {
  Function function;
  std::optional<float> limit;
  float sharpness;
};

class Experts {
 public:
  Experts(ExpertMatrices gates, ExpertMatrices ups, ExpertMatrices downs, ExpertGate);

  // `routes` is what route() gives.
  void run(Runtime&, const Matrix& x, const Matrix& routes, const Matrix& out) const;

 private:
  class Wave;

  ExpertMatrices gates_, ups_, downs_;
  ExpertGate gate_;
  bool share_inputs_ = true;  // whether activations are prepared alike for every gate and up
};

}  // namespace treadle
