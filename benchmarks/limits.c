// The machine's two limits, as JSON: read bandwidth and int8 multiply-add rate.
// Each is the best of several short trials, on OMP_NUM_THREADS threads.
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTOR_REGISTER "+v"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define VECTOR_REGISTER "+w"
#else
#error "only x86-64 and 64-bit Arm are supported"
#endif

// Each variant does one multiply-add for every byte of a vector.
#if defined(__AVX512VNNI__)
#define INSTRUCTIONS "AVX-512 VNNI"
#define MULTIPLY_ADD(sum, x) _mm512_dpbusd_epi32(sum, x, x)
typedef __m512i Vector;
#elif defined(__AVX512BW__)
#define INSTRUCTIONS "AVX-512"
#define MULTIPLY_ADD(sum, x) _mm512_add_epi16(sum, _mm512_maddubs_epi16(x, x))
typedef __m512i Vector;
#elif defined(__AVXVNNI__)
#define INSTRUCTIONS "AVX-VNNI"
#define MULTIPLY_ADD(sum, x) _mm256_dpbusd_avx_epi32(sum, x, x)
typedef __m256i Vector;
#elif defined(__AVX2__)
#define INSTRUCTIONS "AVX2"
#define MULTIPLY_ADD(sum, x) _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x))
typedef __m256i Vector;
#elif defined(__x86_64__)
#define INSTRUCTIONS "SSSE3"
#define MULTIPLY_ADD(sum, x) _mm_add_epi16(sum, _mm_maddubs_epi16(x, x))
typedef __m128i Vector;
#elif defined(__ARM_FEATURE_DOTPROD)
#define INSTRUCTIONS "NEON dot product"
#define MULTIPLY_ADD(sum, x) vdotq_s32(sum, (int8x16_t)x, (int8x16_t)x)
typedef int32x4_t Vector;
#else
#define INSTRUCTIONS "NEON"
#define LOW(x) vget_low_s8((int8x16_t)x)
#define MULTIPLY_ADD(sum, x) \
  vmlal_high_s8(vmlal_s8(sum, LOW(x), LOW(x)), (int8x16_t)x, (int8x16_t)x)
typedef int16x8_t Vector;
#endif

// Makes the compiler forget what it knows of a value, so that it neither hoists
// nor drops the work.
#define OPAQUE(value) __asm__ volatile("" : VECTOR_REGISTER(value))

enum { kLine = 64, kHugePage = 2 << 20, kBlock = 8 << 20, kBlocks = 256, kSums = 12, kTrials = 4 };

// How many sequential streams keep the most reads in flight differs between
// CPUs.
static double read_rate(const char* memory, int streams) {
  const size_t length = kBlock / streams;
  const double start = omp_get_wtime();
#pragma omp parallel for schedule(static)
  for (size_t block = 0; block < kBlocks; block++) {
    for (size_t offset = 0; offset < length; offset += kLine) {
      for (int stream = 0; stream < streams; stream++) {
        // One byte brings in its whole cache line.
        (void)*(const volatile char*)(memory + block * kBlock + stream * length + offset);
      }
    }
  }
  return (double)kBlock * kBlocks / (omp_get_wtime() - start);
}

static double multiply_add_rate(void) {
  const long repeats = 20 * 1000 * 1000;
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    // Enough independent sums to hide the instructions' latency.
    Vector sums[kSums] = {0}, operand = {1};
    for (long repeat = 0; repeat < repeats; repeat++) {
#pragma GCC unroll 12
      for (int i = 0; i < kSums; i++) {
        OPAQUE(operand);
        Vector sum = MULTIPLY_ADD(sums[i], operand);
        OPAQUE(sum);
        sums[i] = sum;
      }
    }
  }
  const double count = (double)repeats * kSums * sizeof(Vector) * omp_get_max_threads();
  return count / (omp_get_wtime() - start);
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
  const size_t size = (size_t)kBlock * kBlocks;
  char* memory = aligned_alloc(kHugePage, size);
  if (!memory) {
    perror("cannot allocate the buffer to read");
    return 1;
  }
  madvise(memory, size, MADV_HUGEPAGE);
  // The thread that will read a block touches it first, which places it on that
  // thread's node.
#pragma omp parallel for schedule(static)
  for (size_t block = 0; block < kBlocks; block++) memset(memory + block * kBlock, 1, kBlock);

  double bytes = 0, macs = 0;
  for (int trial = 0; trial < kTrials; trial++) {
    for (int streams = 1; streams <= 8; streams *= 2) {
      bytes = larger(bytes, read_rate(memory, streams));
    }
    macs = larger(macs, multiply_add_rate());
  }
  printf(
      "{\"bytes_per_second\": %.0f, \"macs_per_second\": %.0f, "
      "\"instructions\": \"%s\"}\n",
      bytes, macs, INSTRUCTIONS);
  free(memory);
}
