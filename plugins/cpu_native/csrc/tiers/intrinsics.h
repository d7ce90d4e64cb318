// The CPU's intrinsics, or in a test build a software model of them.
#pragma once

#if defined(TREADLE_EMULATION)
#include TREADLE_EMULATION
#define TREADLE_KEEP_IN_REGISTER(vector)
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
// GCC 12 warns about the undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
// Stops the compiler from reordering a chain of integer sums, which makes it spill them.
#define TREADLE_KEEP_IN_REGISTER(vector) asm("" : "+v"(vector))
#endif
