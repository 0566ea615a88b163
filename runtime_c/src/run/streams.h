// Tells apart two stream ids that have one number; see memory/extras.h.
#pragma once

#include "run/run.h"

// Whether transactions of another stream, which has the same number, are waiting in the domain or open.
// `name` is NULL for an int. With the lock.
bool dfrt_is_number_taken(const dfrt_domain* domain, int64_t stream_id, const dfrt_stream_name* name);
