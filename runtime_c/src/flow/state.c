#include "flow/state.h"

dfrt_activation dfrt_passed = {.is_cut = true};
