// Every constant that trades one cost against another. Times are nanoseconds.
#pragma once

#include <dflow/udf.h>

// The constants that tests change. Each run takes a copy of `dfrt_next_tuning` when it is created.
typedef struct dfrt_tuning {
  int64_t watchdog;
  int64_t slow_call;
  int64_t trivial_call;
} dfrt_tuning;
extern dfrt_tuning dfrt_next_tuning;

// Marks a function on every message's path: all that it calls is inlined, except what is DFRT_NOINLINE.
#define DFRT_HOT __attribute__((flatten, hot))
#define DFRT_NOINLINE __attribute__((noinline))

// Waking a sleeping thread costs about 40 us, so a waiter stays awake for about as long. It yields now and
// then, in case the thread that it waits for needs this core, and otherwise pauses, in case that thread is on
// its sibling.
#define DFRT_PAUSE_NS 3000
#define DFRT_PAUSES_PER_LOOK 4
#define DFRT_SPIN_NS 60000
// A yield that returns sooner found the core unwanted. One that returns later gave it to a thread that does
// not wait in turn, and yielding to that at once would lose a time slice for each message.
#define DFRT_SHORTEST_TURN_NS 2000
#define DFRT_LONGEST_TURN_NS 200000
// Under a CPU quota too small for a waiter and the thread that it waits for, spinning spends the time that
// the work needs. A waiter then spins only for about the CPU time that sleeping and waking would take.
#define DFRT_CPUS_TO_SPIN 2
#define DFRT_RATIONED_SPIN_NS 10000

// The run's lock is held for tens of nanoseconds; a longer wait means that its holder lost its core.
#define DFRT_LOCK_SPINS 400

// A call longer than this is worth overlapping with other nodes. Python's bar is higher, since a second
// worker must also fight for the GIL.
#define DFRT_SLOW_CALL_NS 4000
#define DFRT_SLOW_PYTHON_CALL_NS 30000
// A call this short takes less than handing the run's lock to another core does.
#define DFRT_TRIVIAL_CALL_NS 500
// A replica counts as slow until this many timed calls in a row were quick.
#define DFRT_SLOW_CREDIT 4
// Two clock reads would be a fifth of a quick C++ call, so only one call in this many is timed. A prime, so
// that a pattern in the calls does not keep step with it.
#define DFRT_TIMED_CALL_INTERVAL 17
// The same for trivial calls, which take less time to make than to time.
#define DFRT_TIMED_TRIVIAL_CALL_INTERVAL 61
// A node whose calls take this long on average has their CPU time read too, which takes a microsecond.
#define DFRT_CPU_TIMED_CALL_NS 100000
// To read how long a call waited for a core takes about 10 us, so it is read once in this much call time.
#define DFRT_RUN_DELAY_INTERVAL_NS 2000000
// Call times are counted in 8 buckets to each doubling, up to 20 hours.
#define DFRT_BUCKET_BITS 3
#define DFRT_BUCKET_COUNT 352

// Each of a trace's two buffers holds 50 ms of the quickest calls. What is in them is written this often.
#define DFRT_TRACE_EVENTS (1u << 17)
#define DFRT_TRACE_FLUSH_NS 200000000

// How far down the ready list a worker looks for a replica in its current language (Python or C++).
#define DFRT_READY_LOOKAHEAD 4
// How often a replica may be passed over for that: enough to empty the queues of several stages.
#define DFRT_MAX_LOST_TURNS 64

// A parallel for wakes one helper for this many pieces, since waking takes about as long as a piece. A few
// threads saturate memory bandwidth, which limits most kernels.
#define DFRT_PIECES_PER_HELPER 3
#define DFRT_MAX_HELPERS 7

// How often the monitor checks whether a non-blocking call has blocked, while other replicas need a worker.
#define DFRT_TICK_NS 1000000
#define DFRT_WATCHDOG_NS 1500000000

// How long a replica opens and resumes calls at a stretch, before the tasks of its event loop get a turn.
#define DFRT_LOOP_POLL_NS 1000000

// Backoff for init-again and proc-pending.
#define DFRT_FIRST_RETRY_NS 100000
#define DFRT_LAST_RETRY_NS 50000000

// Free buffers are kept up to this many bytes, or as many as were once in use together if that is more.
#define DFRT_POOL_CACHE_BYTES (16u << 20)
// Cached buffers go back to the system when the run has had no transaction for this long.
#define DFRT_IDLE_NS 1000000000
// Free message headers are small, but a burst of submissions should not pin them for good.
#define DFRT_POOL_CACHE_HEADERS 4096
// A busy worker keeps a few for itself, since a quick call would otherwise take the pool's lock twice.
#define DFRT_HEADERS_AT_HAND 4
#define DFRT_CACHED_TRANSACTIONS 1024

// Up to a page, a payload is cheaper to copy through a ring than to lend and get back.
#define DFRT_INLINE_BYTES 4096
#define DFRT_RING_BYTES (64u << 10)
// The arena is only address space: this many times the memory limit, against fragmentation, and some for
// rings.
#define DFRT_ARENA_SLACK 4
#define DFRT_ARENA_RING_BYTES ((uint64_t)1 << 30)

// Calls to an executor are pipelined, so that one context switch serves many. Where a node has several
// replicas, each is sent only this much work ahead, since another may be free sooner.
#define DFRT_MAX_CALLS_AHEAD 64
#define DFRT_WORK_AHEAD_NS 500000
// Unless the order is "run", calls that have waited this long behind another are recalled, for any replica
// to take. To recall one from another host takes a round trip.
#define DFRT_RECALL_NS 500000
#define DFRT_REMOTE_RECALL_NS 10000000
// The I/O thread puts a batch together itself if that copies no more than this.
#define DFRT_QUICK_BATCH_BYTES (64u << 10)
// An executor leases output blocks in advance for its queued calls, up to this many bytes.
#define DFRT_SPARE_BYTES (1u << 20)
// The inputs and outputs of pipelined calls must fit into this fraction of the memory limit.
#define DFRT_MEMORY_AHEAD_DIVISOR 16
// An executor's output is refused at the memory limit, where a thread's is only counted. So what the flow
// keeps beyond its bounds leaves this fraction free, and the run stops or fails before calls fail one by one.
#define DFRT_MEMORY_RESERVE_DIVISOR 4

// A call to another host costs hundreds of microseconds, and so does a stored object. A payload up to this
// size goes with its record.
#define DFRT_REMOTE_INLINE_BYTES (64u << 10)
// An executor with more calls to make delays its replies this long, so that they share a message batch.
#define DFRT_REPLY_LINGER_NS 2000000
// An executor on another host whose call has timed out lives this much longer, so that its last records can
// leave. If they cannot, the driver recovers them from the journal, which takes longer.
#define DFRT_LAST_WORDS_NS 100000000
// How long a task that has timed out gets to heed its cancellation, before it counts as hung.
#define DFRT_CANCEL_GRACE_NS 1000000000
// A local executor that is silent for this much longer than a call_timeout is frozen. It allows for pickling
// a large result on a loaded machine.
#define DFRT_FROZEN_NS 3000000000
// To fill a message batch, this many calls may be in flight for each node, within these bounds of work and
// size. A queue_depth below the default is taken literally.
#define DFRT_REMOTE_CALLS_PER_NODE 256
#define DFRT_DEEP_QUEUE 16
#define DFRT_REMOTE_AHEAD_NS 10000000
#define DFRT_REMOTE_AHEAD_BYTES (16u << 20)
#define DFRT_MAX_REMOTE_CALLS 2048
// Each reply names the rest of its chain, so a longer one is cut.
#define DFRT_MAX_FOLLOWERS 31

// How many unmatched transactions a cross-domain join keeps for each input, unless df.Align says otherwise.
#define DFRT_JOIN_CACHE 1024

// Under order="stream" or "none", max_in_flight is by default this many times what one stream can fill.
#define DFRT_STREAMS_IN_FLIGHT 8

// How many stream ids balance="stream" gives their replicas in turn. Each takes about 50 bytes for good.
#define DFRT_NUMBERED_STREAMS 4096

// How many items a stalled stream's generator may make, so that it ends and frees its replica for the others.
#define DFRT_MAX_OVERRUN 1024

// What may wait to be dumped: this many bytes, or this fraction of the memory limit.
#define DFRT_TAP_BYTES (64u << 20)
#define DFRT_TAP_MEMORY_DIVISOR 8

// Bounds on what piles up when nobody reads it.
#define DFRT_MAX_UNREAD_FAILURES 1024
#define DFRT_MAX_UNREAD_LOGS 4096
