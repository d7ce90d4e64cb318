// What the processor offers and the operating system allows.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "layout.h"

namespace treadle {

// Named as in /proc/cpuinfo, with three more for the system's part: os_avx and os_avx512 (it saves
// those registers) and os_amx (it does, and it has granted this process the tiles).
using Features = std::set<std::string>;

Features detect_features();

Tuning detect_tuning();

}  // namespace treadle
