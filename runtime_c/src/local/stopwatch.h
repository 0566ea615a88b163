// Times the calls of a node's code, for statistics, traces and the scheduler.
//
// Reading a precise clock costs a tenth of a quick call, and a coarse one a fiftieth. So only a sample of
// quick C++ calls is timed precisely, and the coarse clock catches any other that turns out long.
#pragma once

#include "local/replica.h"

// Around a call or a part of one: the first releases the lock, and the second takes it again.
void dfrt_enter_code(dfrt_processor* processor, dfrt_worker* worker, bool is_quick);
void dfrt_leave_code(dfrt_processor* processor, dfrt_worker* worker);
// As dfrt_enter_code(), while `worker->now` is still right.
void dfrt_enter_code_again(dfrt_processor* processor, dfrt_worker* worker, bool is_quick);
// Records a call that an executor has timed; and one that its executor died in.
void dfrt_note_remote_span(const dfrt_task* task, const dfrt_span* span);
void dfrt_note_fatal_span(const dfrt_task* task);
