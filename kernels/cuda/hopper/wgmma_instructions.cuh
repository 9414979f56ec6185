// The wgmma instructions that our kernels use, each on 64 rows and 16 terms of the sum. Inline
// assembly must spell out every register, hence the macros.
#ifndef ATTND_KERNELS_CUDA_HOPPER_WGMMA_INSTRUCTIONS_CUH_
#define ATTND_KERNELS_CUDA_HOPPER_WGMMA_INSTRUCTIONS_CUH_

#include <cstdint>

#include "kernels/dtype.h"

// clang-format off
#define ATTND_SLOTS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define ATTND_SLOTS_32 ATTND_SLOTS_16 "," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ATTND_SLOTS_40 ATTND_SLOTS_32 "," "%32,%33,%34,%35,%36,%37,%38,%39"
#define ATTND_SLOTS_48 ATTND_SLOTS_40 "," "%40,%41,%42,%43,%44,%45,%46,%47"
#define ATTND_SLOTS_64 ATTND_SLOTS_48 "," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ATTND_SLOTS_96 ATTND_SLOTS_64 "," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define ATTND_SLOTS_128 ATTND_SLOTS_96 "," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define ATTND_SUMS_4(as, i) as(d[i]), as(d[(i) + 1]), as(d[(i) + 2]), as(d[(i) + 3])
#define ATTND_SUMS_8(as, i) ATTND_SUMS_4(as, i), ATTND_SUMS_4(as, (i) + 4)
#define ATTND_SUMS_16(as, i) ATTND_SUMS_8(as, i), ATTND_SUMS_8(as, (i) + 8)
#define ATTND_SUMS_32(as, i) ATTND_SUMS_16(as, i), ATTND_SUMS_16(as, (i) + 16)
#define ATTND_SUMS_40(as, i) ATTND_SUMS_32(as, i), ATTND_SUMS_8(as, (i) + 32)
#define ATTND_SUMS_48(as, i) ATTND_SUMS_32(as, i), ATTND_SUMS_16(as, (i) + 32)
#define ATTND_SUMS_64(as, i) ATTND_SUMS_32(as, i), ATTND_SUMS_32(as, (i) + 32)
#define ATTND_SUMS_96(as, i) ATTND_SUMS_64(as, i), ATTND_SUMS_32(as, (i) + 64)
#define ATTND_SUMS_128(as, i) ATTND_SUMS_64(as, i), ATTND_SUMS_64(as, (i) + 64)

#define ATTND_WGMMA_ASM(type, as, add, columns, count, operands, ...)                \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, " add ", 0;\n"                    \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" ATTND_SLOTS_##count "}, " operands "; }"                         \
               : ATTND_SUMS_##count(as, 0) : __VA_ARGS__)

// Sums that are not added to are pure outputs, or ptxas would keep their registers all along.
#define ATTND_WGMMA_OF(type, ...)                  \
  if (add) {                                       \
    ATTND_WGMMA_ASM(type, "+f", "1", __VA_ARGS__); \
  } else {                                         \
    ATTND_WGMMA_ASM(type, "=f", "0", __VA_ARGS__); \
  }

#define ATTND_WGMMA(...)                     \
  if constexpr (kDType == DType::kFloat16) { \
    ATTND_WGMMA_OF("f16", __VA_ARGS__)       \
  } else {                                   \
    ATTND_WGMMA_OF("bf16", __VA_ARGS__)      \
  }

#define ATTND_REGISTERS_OF_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
// clang-format on

namespace attnd::cuda {

// In each of these, `add` must be known at compile time and says whether the product is added to
// `d`. A uint64_t is a descriptor of shared memory.

// d = a b^T
template <DType kDType, int kCount>
__device__ __forceinline__ void WgmmaTransposed(float (&d)[kCount], uint64_t a, uint64_t b,
                                                bool add) {
  if constexpr (kCount == 16) {
    ATTND_WGMMA(32, 16, "%16, %17, add, 1, 1, 0, 0", "l"(a), "l"(b))
  } else if constexpr (kCount == 32) {
    ATTND_WGMMA(64, 32, "%32, %33, add, 1, 1, 0, 0", "l"(a), "l"(b))
  } else if constexpr (kCount == 40) {
    ATTND_WGMMA(80, 40, "%40, %41, add, 1, 1, 0, 0", "l"(a), "l"(b))
  } else if constexpr (kCount == 48) {
    ATTND_WGMMA(96, 48, "%48, %49, add, 1, 1, 0, 0", "l"(a), "l"(b))
  } else {
    static_assert(kCount == 64);
    ATTND_WGMMA(128, 64, "%64, %65, add, 1, 1, 0, 0", "l"(a), "l"(b))
  }
}

template <DType kDType, int kCount>
__device__ __forceinline__ void WgmmaTransposed(float (&d)[kCount], const uint32_t* a, uint64_t b,
                                                bool add) {
  if constexpr (kCount == 16) {
    ATTND_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, add, 1, 1, 0", ATTND_REGISTERS_OF_A, "l"(b))
  } else if constexpr (kCount == 32) {
    ATTND_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, add, 1, 1, 0", ATTND_REGISTERS_OF_A, "l"(b))
  } else if constexpr (kCount == 40) {
    ATTND_WGMMA(80, 40, "{%40, %41, %42, %43}, %44, add, 1, 1, 0", ATTND_REGISTERS_OF_A, "l"(b))
  } else {
    static_assert(kCount == 64);
    ATTND_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, add, 1, 1, 0", ATTND_REGISTERS_OF_A, "l"(b))
  }
}

// d = a b
template <DType kDType>
__device__ __forceinline__ void Wgmma(float (&d)[64], uint64_t a, uint64_t b, bool add) {
  ATTND_WGMMA(128, 64, "%64, %65, add, 1, 1, 0, 1", "l"(a), "l"(b))
}

template <DType kDType, int kCount>
__device__ __forceinline__ void Wgmma(float (&d)[kCount], const uint32_t* a, uint64_t b, bool add) {
  if constexpr (kCount == 32) {
    ATTND_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, add, 1, 1, 1", ATTND_REGISTERS_OF_A, "l"(b))
  } else if constexpr (kCount == 40) {
    ATTND_WGMMA(80, 40, "{%40, %41, %42, %43}, %44, add, 1, 1, 1", ATTND_REGISTERS_OF_A, "l"(b))
  } else if constexpr (kCount == 48) {
    ATTND_WGMMA(96, 48, "{%48, %49, %50, %51}, %52, add, 1, 1, 1", ATTND_REGISTERS_OF_A, "l"(b))
  } else if constexpr (kCount == 64) {
    ATTND_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, add, 1, 1, 1", ATTND_REGISTERS_OF_A, "l"(b))
  } else if constexpr (kCount == 96) {
    ATTND_WGMMA(192, 96, "{%96, %97, %98, %99}, %100, add, 1, 1, 1", ATTND_REGISTERS_OF_A, "l"(b))
  } else {
    static_assert(kCount == 128);
    ATTND_WGMMA(256, 128, "{%128, %129, %130, %131}, %132, add, 1, 1, 1", ATTND_REGISTERS_OF_A,
                "l"(b))
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HOPPER_WGMMA_INSTRUCTIONS_CUH_
