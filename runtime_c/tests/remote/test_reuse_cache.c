// A message that a join reuses crosses to an executor once, however many calls have it.
#include "harness.h"
#include "remote/wire/codec.h"

#define ITEM_COUNT 500

typedef struct lane {
  dfrt_pool* pool;
  dfrt_sent_reuses sent;
  dfrt_kept_reuses kept;
  size_t record_size;  // of the last argument
} lane;

static dflow_msg* reused_list(lane* self, char mark) {
  dflow_msg* list = dfrt_msg_create_list(self->pool, ITEM_COUNT);
  for (size_t index = 0; index < ITEM_COUNT; index++) {
    dflow_msg* item = dfrt_msg_alloc_raw(self->pool, DFLOW_MSG_RAW, 1);
    *(char*)dfrt_buffer_bytes(item->buffer) = mark;
    dfrt_msg_set_item(list, index, item);
  }
  list->reuse = dfrt_reuse_create(0);
  return list;
}

static char mark_of(const dflow_msg* list) {
  return *(const char*)dfrt_msg_item(list, ITEM_COUNT - 1)->payload.data;
}

static dflow_msg* carry(lane* self, const dflow_msg* msg) {
  const dfrt_codec codec = {.pool = self->pool, .copied_bytes = DFRT_INLINE_BYTES, .kept = &self->kept};
  dfrt_pipe pipe = {0};
  dfrt_put_argument(&pipe, &codec, &self->sent, msg);
  self->record_size = pipe.end;
  dfrt_cursor cursor = {pipe.bytes, pipe.end};
  dflow_msg* arrived;
  CHECK_EQUAL(dfrt_get_message(&cursor, &codec, &arrived), DFLOW_OK);
  dfrt_pipe_clear(&pipe);
  return arrived;
}

static void check_crossing(lane* self, const dflow_msg* list, bool is_first) {
  dflow_msg* arrived = carry(self, list);
  CHECK_EQUAL(mark_of(arrived), mark_of(list));
  CHECK_EQUAL(self->record_size > ITEM_COUNT, is_first);
  dfrt_msg_release(arrived);
}

static void close_lane(lane* self) {
  dfrt_sent_reuses_clear(&self->sent);
  dfrt_kept_reuses_clear(&self->kept);
  CHECK_EQUAL(dfrt_pool_read_stats(self->pool).live_buffers, 0);
  dfrt_pool_release(self->pool);
}

static void lists_that_alternate_cross_once_each(void) {
  lane self = {.pool = dfrt_pool_create(1 << 20)};
  dflow_msg* lists[] = {reused_list(&self, 'a'), reused_list(&self, 'b'), reused_list(&self, 'c')};
  for (int call = 0; call < 12; call++) check_crossing(&self, lists[call % 3], call < 3);
  for (int index = 0; index < 3; index++) dfrt_msg_release(lists[index]);
  close_lane(&self);
}

static void a_list_that_is_over_gives_up_its_slot(void) {
  lane self = {.pool = dfrt_pool_create(1 << 20)};
  for (char mark = 'a'; mark < 'h'; mark++) {
    dflow_msg* list = reused_list(&self, mark);
    check_crossing(&self, list, true);
    check_crossing(&self, list, false);
    dfrt_msg_release(list);
  }
  CHECK_EQUAL(self.kept.count, 1);
  CHECK_EQUAL(dfrt_pool_read_stats(self.pool).used_bytes, 0);
  close_lane(&self);
}

static void the_members_of_a_batch_share_one_list(void) {
  lane self = {.pool = dfrt_pool_create(1 << 20)};
  dflow_msg *list = reused_list(&self, 'a'), *batch = dfrt_msg_create_list(self.pool, 2);
  dfrt_msg_set_item(batch, 0, dfrt_msg_retain(list));
  dfrt_msg_set_item(batch, 1, list);
  dfrt_msg_release(carry(&self, batch));
  dflow_msg* arrived = carry(&self, batch);
  CHECK(self.record_size < ITEM_COUNT);
  CHECK(dfrt_msg_item(arrived, 0)->reuse == dfrt_msg_item(arrived, 1)->reuse);
  CHECK_EQUAL(mark_of(dfrt_msg_item(arrived, 1)), 'a');
  dfrt_msg_release(arrived);
  dfrt_msg_release(batch);
  close_lane(&self);
}

int main(void) {
  RUN(lists_that_alternate_cross_once_each);
  RUN(a_list_that_is_over_gives_up_its_slot);
  RUN(the_members_of_a_batch_share_one_list);
}
