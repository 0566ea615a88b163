// What a stage is doing, for statistics and explain().
#ifndef DFRT_FLOW_ACTIVITY_H_
#define DFRT_FLOW_ACTIVITY_H_

typedef enum dfrt_activity {
  DFRT_WORKS,
  DFRT_LACKS_INPUT,
  DFRT_LACKS_PARTNER,  // a join has some of its inputs
  DFRT_LACKS_ROOM
} dfrt_activity;

#endif  // DFRT_FLOW_ACTIVITY_H_
