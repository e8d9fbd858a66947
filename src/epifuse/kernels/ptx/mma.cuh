// Warp-level matrix instructions: `mma.sync` and `ldmatrix` (sm_80), and `stmatrix` (sm_90).
#pragma once

#include "common/numbers.cuh"

// Moves four 8 x 8 matrices of 16-bit elements between `words` and `address` in shared memory.
// `MODIFIER` is ".trans" to transpose each matrix.
#define STORE_MATRICES(MODIFIER)                                          \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" MODIFIER                   \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),      \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) \
               : "memory")
#define LOAD_MATRICES(MODIFIER)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
               : "r"(address)                                                                 \
               : "memory")

#define WARP_MMA(TYPES)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col" TYPES                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// Adds a 16 x 8 x 16 matmul of bf16 or fp16 operands to four `sums`. They have the layout of 8
// columns of a warp's rows in a wgmma accumulator.
template <class T> DEV void warp_mma(float* sums, Array<u32, 4> left, Array<u32, 2> right) {
  if constexpr (same_type<T, bf16>) WARP_MMA(".f32.bf16.bf16.f32");
  else WARP_MMA(".f32.f16.f16.f32");
}
