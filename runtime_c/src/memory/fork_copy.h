// A forked child expects memory of its own, but in a shared block it would see the parent's next message. So
// each block that it may look at is copied before the fork, and the copy takes the block's place in the
// child.
#pragma once

#include <string.h>
#include <sys/mman.h>

// NULL if there is no memory. The child then crashes where it would have read wrong bytes.
static inline void* dfrt_fork_copy_take(const void* block, size_t size) {
  void* copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return copy != MAP_FAILED ? memcpy(copy, block, size) : NULL;
}

// These two accept NULL.
static inline void dfrt_fork_copy_discard(void* copy, size_t size) {
  if (copy != NULL) munmap(copy, size);
}

static inline void dfrt_fork_copy_adopt(void* copy, void* block, size_t size) {
  if (copy != NULL) mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, block);
}
