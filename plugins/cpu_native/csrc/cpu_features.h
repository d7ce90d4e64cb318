// What the processor offers and the operating system allows.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace treadle {

// Named as in /proc/cpuinfo, with three more for the system's part: os_avx and os_avx512 (it saves
// those registers) and os_amx (it does, and it has granted this process the tiles).
using Features = std::set<std::string>;

Features detect_features();

// Whether a core draws more from memory as one sequential stream than as two. Zen 5 does.
bool prefers_one_stream();

}  // namespace treadle
