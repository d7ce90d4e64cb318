// A runtime's threads and nodes from Python, and what a profile reports of them.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "peaks.h"
#include "python/arrays.h"
#include "step.h"

namespace treadle {
namespace {

std::vector<size_t> node_bytes(Runtime& runtime) {
  const Working working(runtime);
  std::vector<size_t> bytes;
  for (const Arena& arena : runtime.arenas) bytes.push_back(arena.allocated());
  return bytes;
}

void linger(Runtime& runtime, double seconds) {
  require(0 <= seconds && seconds <= 1, "threads may linger for at most a second");
  runtime.pool.linger(std::chrono::nanoseconds(int64_t(seconds * 1e9)));
}

double bandwidth(Runtime& runtime, size_t bytes) {
  const Working working(runtime);
  return peak_bandwidth(runtime, bytes);
}

double integer_rate(Runtime& runtime, const std::string& tier) {
  const Working working(runtime);
  return peak_integer_rate(runtime, tier);
}

}  // namespace

void bind_runtime(nb::module_& module) {
  using namespace nb::literals;
  module.attr("ANY_NODE") = kAnyNode;
  module.def("binding_error", binding_error, "node"_a);
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<std::string, int>(), "tier"_a, "threads"_a)
      .def(nb::init<std::string, std::vector<int>, std::vector<int>>(), "tier"_a, "threads"_a,
           "nodes"_a)
      .def("worker_ids", [](const Runtime& runtime) { return runtime.pool.worker_ids(); })
      .def("node_bytes", node_bytes)
      .def("linger", linger, "seconds"_a)
      .def("peak_bandwidth", bandwidth, "bytes"_a)
      .def("peak_integer_rate", integer_rate, "tier"_a);
  nb::class_<OpProfile>(module, "OpProfile")
      .def_ro("seconds", &OpProfile::seconds)
      .def_prop_ro("bytes", [](const OpProfile& op) { return op.work.bytes; })
      .def_prop_ro("products", [](const OpProfile& op) { return op.work.products; })
      .def_prop_ro("fork_joins", [](const OpProfile& op) { return op.counts.fork_joins; })
      .def_prop_ro("tasks", [](const OpProfile& op) { return op.counts.tasks; });
}

}  // namespace treadle
