// Looks now and then for work that has no thread, and gives an idle run's cached memory back.
//
// Under the lock, work that can be done always has a thread on its way. So whatever the watchdog finds is a
// lost wake-up: it is rescued and counted, and the count fails the tests.
#pragma once

#include "run/run.h"

// With the lock.
void dfrt_start_watchdog(dfrt_run* run);
