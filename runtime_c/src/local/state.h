// The states of a processor, as run.stats() shows them.
//
//   Init -> InitFlowFunc -> Ready -> PrepareInputData -> CallFlowFunc -> ScheduleFinish -> Ready
//
// From Ready, a pending exception leads to CallFlowFuncProcExp before any data. From ScheduleFinish, outputs
// that found a full queue lead to RepublishOutputData until their readers have made room, and a call that
// yielded or is pending leads back to CallFlowFunc. Suspend stands in for Ready while the node discards its
// input. ProcError is final.
#pragma once

#define DFRT_STATES(X)                                   \
  X(DFRT_INIT, "Init")                                   \
  X(DFRT_INIT_FLOW_FUNC, "InitFlowFunc")                 \
  X(DFRT_READY, "Ready")                                 \
  X(DFRT_PREPARE_INPUT_DATA, "PrepareInputData")         \
  X(DFRT_CALL_FLOW_FUNC, "CallFlowFunc")                 \
  X(DFRT_CALL_FLOW_FUNC_PROC_EXP, "CallFlowFuncProcExp") \
  X(DFRT_REPUBLISH_OUTPUT_DATA, "RepublishOutputData")   \
  X(DFRT_SCHEDULE_FINISH, "ScheduleFinish")              \
  X(DFRT_SUSPEND, "Suspend")                             \
  X(DFRT_PROC_ERROR, "ProcError")

#define DFRT_STATE_ENUMERATOR(state, name) state,
typedef enum dfrt_state { DFRT_STATES(DFRT_STATE_ENUMERATOR) } dfrt_state;
