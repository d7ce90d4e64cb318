// Arrays as they arrive from Python, by DLPack or the buffer protocol. None is ever converted.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "paged_attention.h"

namespace treadle {

namespace nb = nanobind;

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using FloatMatrix = Array<float, 2>;
using IndexVector = Array<const int32_t, 1>;
using IndexMatrix = Array<const int32_t, 2>;

template <class A>
int side(const A& array, int dimension) {
  require(array.shape(dimension) <= kLongestSide, "an array is too large");
  return array.shape(dimension);
}

inline Matrix matrix(const FloatMatrix& array) {
  return {array.data(), side(array, 0), side(array, 1), array.shape(1)};
}

template <class A>
Indexes indexes(const A& array) {
  require(array.size() <= kLongestSide, "an array is too large");
  return {array.data(), array.size()};
}

inline Sequences sequences(const IndexVector& positions, const IndexVector& starts,
                           const IndexMatrix& block_tables) {
  return {indexes(positions), indexes(starts), indexes(block_tables), side(block_tables, 1)};
}

// For the length of a call: Python runs on, and the threads are ours.
struct Working {
  explicit Working(Runtime& runtime) : session(runtime.pool) {}

  nb::gil_scoped_release release;
  ThreadPool::Session session;
};

void bind_runtime(nb::module_&);
void bind_step(nb::module_&);

}  // namespace treadle
