// The tiers in this build, and what each needs of the CPU.
#pragma once

#include <string>
#include <vector>

#include "cpu_features.h"
#include "kernel_table.h"

namespace treadle {

struct Tier {
  std::string name;
  KernelTable kernels;
  Features needs;
};

// Fastest first.
std::vector<Tier> built_tiers();

// Throws if the tier is not built, or cannot run here.
KernelTable usable_kernels(const std::string& tier);

}  // namespace treadle
