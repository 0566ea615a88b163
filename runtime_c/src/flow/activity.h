// What a stage is doing, for statistics and explain().
#pragma once

typedef enum dfrt_activity {
  DFRT_WORKS,
  DFRT_LACKS_INPUT,
  DFRT_LACKS_PARTNER,  // a join has some of its inputs
  DFRT_LACKS_ROOM
} dfrt_activity;
