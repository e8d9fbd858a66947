// `cp.async`, with which a thread copies 16 bytes from global to shared memory (sm_80).
#pragma once

#include "common/base.cuh"

// Waits for all of this thread's `cp.async` copies.
DEV void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies 16 bytes to `address` in shared memory.
DEV void copy_async(u32 address, const u8* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

// Copies the first `bytes` of the 16, and fills the rest with zeros. That takes several more
// instructions.
DEV void copy_async(u32 address, const u8* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(bytes)
               : "memory");
}
