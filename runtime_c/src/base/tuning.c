#include "base/tuning.h"

dfrt_tuning dfrt_next_tuning = {DFRT_WATCHDOG_NS, DFRT_SLOW_CALL_NS, DFRT_TRIVIAL_CALL_NS};
