// Tells a replica that has many calls open which of them something has happened to, so that it never has to
// look at them all. Every function expects the run's lock.
#pragma once

#include "flow/flow.h"

// The subscriptions of one processor that have news.
typedef struct dfrt_news {
  dfrt_list setbacks;  // their tasks may have become unwanted
  dfrt_list openings;  // their generators are paused, and may have room
} dfrt_news;

typedef struct dfrt_subscription {
  dfrt_link link;
  dfrt_list* list;  // one of its news; or that of the gauge whose room it waits for; or NULL
  dfrt_news* news;
  dfrt_task* task;  // NULL while it is not subscribed
  bool is_paused;
} dfrt_subscription;

// Asks for news of a running task, or of the members of a batch. Unsubscribe before they are given back.
void dfrt_subscribe(dfrt_subscription* subscription, dfrt_news* news, dfrt_task* task);
void dfrt_unsubscribe(dfrt_subscription* subscription);
void dfrt_subscription_set_paused(dfrt_subscription* subscription, bool is_paused);

// Takes the next subscription that has had a setback, or NULL.
dfrt_subscription* dfrt_news_take_setback(dfrt_news* news);
// The first paused generator that has room for an item, or NULL. It drops the openings that came to nothing.
// A generator may also go on without room while dfrt_stage_is_contended(), and no news tells of that.
dfrt_subscription* dfrt_news_first_with_room(dfrt_news* news);

// The flow calls these. Each does nothing for a task that is NULL or has no subscription.
void dfrt_note_setback(const dfrt_task* task);
void dfrt_note_opening(const dfrt_task* task);
