// 64-bit Arm with the dot product extension: Graviton 2 and Cortex-A75 onwards.
#include "kernels/all.h"
#include "tiers/intrinsics.h"

namespace treadle {
namespace {

struct Neon : Generic<4> {
  // Of 32 registers, the rest hold four vectors of weights, the activations and the nibble mask.
  static constexpr int kIntTokens = 4, kIntSums = 16;
  static constexpr int kFloatRows = 6, kFloatSums = 24;

  static TREADLE_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
  }

  static TREADLE_INLINE Words load_halves(const void* from) {
    return Words(vmovl_u16(load<uint16x4_t>(from)));
  }

  static TREADLE_INLINE Ints load_bytes(const void* from) {
    return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
  }

  static TREADLE_INLINE Floats load_float16(const void* from) {
    return Floats(vcvt_f32_f16(load<float16x4_t>(from)));
  }

  static TREADLE_INLINE void store_float16(void* to, Floats value) {
    store(to, vcvt_f16_f32(float32x4_t(value)));
  }

  static TREADLE_INLINE Words look_up(const uint8_t (&table)[16], Words indexes) {
    return Words(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(indexes)));
  }

  // The dot product is signed on both sides. Narrow codes pass as they are; bytes shed their bias.
  template <bool Wide>
  static TREADLE_INLINE int32_t start(int32_t low, int32_t high) {
    return Wide ? 0 : low + high;
  }

  template <bool Wide>
  static TREADLE_INLINE Ints dot(Ints sums, Ints codes, Ints x) {
    if constexpr (Wide) codes ^= int32_t(0x80808080);
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(x)));
  }
};

}  // namespace

extern constexpr KernelTable kNeonKernels = kernel_table<Neon>();

}  // namespace treadle
