// The instructions of warp specialization: electing one lane to act for its warp, and moving
// registers between warpgroups with `setmaxnreg` (sm_90).
#pragma once

#include "common/base.cuh"

// Returns true in one lane of a converged warp, and picks the same lane every time.
DEV bool elect_lane() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// These two functions set the registers per thread of the calling warpgroup. `grow_registers`
// blocks until other warpgroups have given up enough.
template <int Registers> DEV void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers> DEV void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
