// What generated kernels are written in. Not for hand-written code.
//
// A kernel's source is compiled once for each level of the processor, and the level is chosen when its
// library is loaded. So all of this has internal linkage, or the linker would keep one level's copy for all.
// It needs -fwrapv and -ffp-contract=off to give NumPy's bits, and includes nothing of the C++ library, to
// compile fast.
#ifndef DFLOW_KERNEL_H_
#define DFLOW_KERNEL_H_

#include <dflow/kernel/elements.h>
#include <dflow/kernel/entry.h>
#include <dflow/kernel/frame.h>
#include <dflow/kernel/library.h>
#include <dflow/kernel/reducers.h>

// GCC cannot see that a loop reads only the lanes of a tile that an earlier one filled.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

// Kept apart from its caller, so that `__restrict` holds and a profile names it.
#define DFLOW_LOOPS [[gnu::noinline, gnu::hot]]

// Before a loop in which no turn reads what another writes.
#ifdef __clang__
#define DFLOW_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define DFLOW_INDEPENDENT _Pragma("GCC ivdep")
#endif

// In a loop with lookups. A compiler would gain little by gathering, and GCC 12 gathers from the wrong places
// where an index is a converted comparison.
#define DFLOW_KEEP_SCALAR __asm__ volatile("")
#define DFLOW_UNROLLED _Pragma("GCC unroll 4")

#endif  // DFLOW_KERNEL_H_
