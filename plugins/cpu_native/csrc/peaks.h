// What the machine can do on a runtime's threads, for a profile to be compared with.
#pragma once

#include "runtime.h"

namespace treadle {

template <class Body>
double seconds_for(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Bytes a second, reading about this much memory, which is placed as a weight would be.
double peak_bandwidth(Runtime&, size_t bytes);

// Multiply-adds of bytes a second, by the tier's vector instructions and nothing else. On `amx`
// those are AVX-512's. Zero for a tier that has no such measure.
double peak_integer_rate(Runtime&, const std::string& tier);

}  // namespace treadle
