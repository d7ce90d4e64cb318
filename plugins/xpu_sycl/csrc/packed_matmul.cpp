// A work-group takes one panel and a tile of tokens, and its sub-groups share out the columns.
// Each lane owns a row, so there is no sum across lanes, and activations are broadcast to all.
#include "linear.h"
#include "slab.h"

namespace treadle {
namespace {

constexpr int kMostSubGroups = 16;
constexpr int kTokenTile = 8;

template <Encoding E, int Tokens>
struct PackedMatmul {
  Slab slab;
  Matrix x;
  Output output;
  sycl::local_accessor<float> partial_sums;  // [sub-group][token][lane]

  [[sycl::reqd_sub_group_size(kLanes)]] void operator()(sycl::nd_item<1> item) const {
    const sycl::sub_group lanes = item.get_sub_group();
    const int lane = lanes.get_local_linear_id();
    const int part = lanes.get_group_linear_id(), parts = lanes.get_group_linear_range();
    // The tiles of one panel are neighbours, so that all but one find it in the cache.
    const int tiles = ceil_div(x.rows, Tokens), id = item.get_group_linear_id();
    const int first_token = id % tiles * Tokens, row = id / tiles * kLanes + lane;

    float sums[Tokens] = {};
    for (int group = part; group * kGroup < slab.columns; group += parts) {
      float inputs[Tokens][2];
#pragma unroll
      for (int i = 0; i < Tokens * 2; ++i) {
        const int token = first_token + i / 2, column = group * kGroup + i % 2 * kLanes + lane;
        inputs[i / 2][i % 2] = token < x.rows && column < slab.columns ? x(token, column) : 0.0f;
      }
      GroupReader<E>(slab, row, group).for_each([&](int j, float weight) {
#pragma unroll
        for (int t = 0; t < Tokens; ++t) {
          sums[t] += weight * sycl::group_broadcast(lanes, inputs[t][j / kLanes], j % kLanes);
        }
      });
    }

#pragma unroll
    for (int t = 0; t < Tokens; ++t) partial_sums[(part * Tokens + t) * kLanes + lane] = sums[t];
    sycl::group_barrier(item.get_group());
    for (int t = part; t < Tokens && first_token + t < x.rows; t += parts) {
      float sum = 0;
      for (int p = 0; p < parts; ++p) sum += partial_sums[(p * Tokens + t) * kLanes + lane];
      if (row < slab.rows) output.store(first_token + t, row, sum);
    }
  }
};

template <Encoding E, int Tokens>
void launch(Queue& queue, const Slab& slab, const Matrix& x, const Output& output) {
  const size_t items = kLanes * std::clamp(slab.columns / (4 * kGroup), 1, kMostSubGroups);
  const size_t work_groups = ceil_div(slab.rows, kLanes) * ceil_div(x.rows, Tokens);
  queue.work.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<float> partial_sums(items * Tokens, handler);
    handler.parallel_for(sycl::nd_range<1>(work_groups * items, items),
                         PackedMatmul<E, Tokens>{slab, x, output, partial_sums});
  });
}

}  // namespace

void multiply_packed(Queue& queue, Slab slab, Matrix x, Output output) {
  with_encoding(slab.encoding, [&](auto encoding) {
    (x.rows == 1 ? launch<encoding(), 1> : launch<encoding(), kTokenTile>)(queue, slab, x, output);
  });
}

}  // namespace treadle
