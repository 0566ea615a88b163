#include "harness.h"

static void buffers_are_aligned_and_as_large_as_asked(void) {
  dfrt_pool* pool = dfrt_pool_create(1 << 30);
  for (uint64_t size = 0; size < 3000000; size += 1 + size / 37) {
    dfrt_buffer* buffer = dfrt_buffer_alloc(pool, size);
    CHECK_EQUAL((uintptr_t)dfrt_buffer_bytes(buffer) % 64, 0);
    memset(dfrt_buffer_bytes(buffer), 1, size);
    dfrt_buffer_release(buffer);
  }
  dfrt_pool_release(pool);
}

static void the_newest_free_buffer_is_reused(void) {
  dfrt_pool* pool = dfrt_pool_create(1 << 30);
  dfrt_buffer *older = dfrt_buffer_alloc(pool, 1000), *newer = dfrt_buffer_alloc(pool, 1000);
  dfrt_buffer_release(older);
  dfrt_buffer_release(newer);
  CHECK(dfrt_buffer_alloc(pool, 990) == newer);
  CHECK_EQUAL(dfrt_pool_read_stats(pool).allocations, 2);
  dfrt_buffer_release(newer);
  dfrt_pool_release(pool);
}

static void the_limit_is_exact(void) {
  dfrt_pool* pool = dfrt_pool_create(1000);
  dfrt_buffer* first = dfrt_buffer_alloc(pool, 600);
  CHECK(dfrt_buffer_alloc(pool, 401) == NULL);
  CHECK(dfrt_buffer_alloc(pool, UINT64_MAX) == NULL);
  dfrt_buffer* second = dfrt_buffer_alloc(pool, 400);
  CHECK(second != NULL);
  dfrt_buffer_release(first);
  dfrt_buffer_release(second);
  dfrt_pool_release(pool);
}

static void sizes_that_keep_changing_leave_a_bounded_cache(void) {
  dfrt_pool* pool = dfrt_pool_create(1 << 30);
  for (uint64_t size = 1000; size < 12000000; size += size / 9)
    dfrt_buffer_release(dfrt_buffer_alloc(pool, size));
  CHECK(dfrt_pool_read_stats(pool).cached_bytes <= 2 * DFRT_POOL_CACHE_BYTES);
  dfrt_pool_release(pool);
}

static void a_message_outlives_its_pool_s_creator(void) {
  dfrt_pool* pool = dfrt_pool_create(1 << 20);
  dflow_msg* msg = dfrt_msg_alloc_tensor(pool, DFLOW_INT64, 0, NULL);
  *(int64_t*)dfrt_msg_mutable_data(msg) = 42;
  dfrt_pool_release(pool);
  CHECK_EQUAL(value_of(msg), 42);
}

static void a_shared_buffer_is_copied_for_writing(void) {
  dfrt_pool* pool = dfrt_pool_create(1 << 20);
  dflow_msg* msg = dfrt_msg_alloc_tensor(pool, DFLOW_INT64, 0, NULL);
  CHECK(dfrt_msg_mutable_data(msg) == msg->payload.data);
  *(int64_t*)dfrt_msg_mutable_data(msg) = 1;
  dflow_msg* clone = dfrt_msg_clone(pool, msg);
  CHECK(clone->payload.data == msg->payload.data);
  *(int64_t*)dfrt_msg_mutable_data(clone) += 1;
  CHECK_EQUAL(value_of(msg), 1);
  CHECK_EQUAL(value_of(clone), 2);
  dfrt_pool_release(pool);
}

static void impossible_shapes_are_refused(void) {
  dfrt_pool* pool = dfrt_pool_create(1 << 20);
  CHECK(dfrt_msg_alloc_tensor(pool, DFLOW_UINT8, 1, (int64_t[]){-1}) == NULL);
  CHECK(dfrt_msg_alloc_tensor(pool, DFLOW_UINT8, 2, (int64_t[]){1LL << 32, 1LL << 32}) == NULL);
  CHECK(dfrt_msg_alloc_tensor(pool, DFLOW_UINT8, 33, (int64_t[33]){0}) == NULL);
  dflow_msg* msg = dfrt_msg_alloc_tensor(pool, DFLOW_UINT8, 2, (int64_t[]){2, 6});
  CHECK(!dfrt_msg_reshape(msg, 1, (int64_t[]){13}));
  CHECK(dfrt_msg_reshape(msg, 3, (int64_t[]){3, 2, 2}));
  CHECK_EQUAL(msg->payload.rank, 3);
  dfrt_msg_release(msg);
  dfrt_pool_release(pool);
}

int main(void) {
  RUN(buffers_are_aligned_and_as_large_as_asked);
  RUN(the_newest_free_buffer_is_reused);
  RUN(the_limit_is_exact);
  RUN(sizes_that_keep_changing_leave_a_bounded_cache);
  RUN(a_message_outlives_its_pool_s_creator);
  RUN(a_shared_buffer_is_copied_for_writing);
  RUN(impossible_shapes_are_refused);
}
