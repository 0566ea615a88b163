#include "flow/subscription.h"

#include "flow/internal.h"

void dfrt_subscribe(dfrt_subscription* subscription, dfrt_news* news, dfrt_task* task) {
  *subscription = (dfrt_subscription){.news = news, .task = task};
  DFRT_EACH_SERVED(each, task) each->subscription = subscription;
}

void dfrt_unsubscribe(dfrt_subscription* subscription) {
  if (subscription->task == NULL) return;
  DFRT_MOVE_TO(subscription, NULL);
  DFRT_EACH_SERVED(each, subscription->task) each->subscription = NULL;
  subscription->task = NULL;
}

void dfrt_subscription_set_paused(dfrt_subscription* subscription, bool is_paused) {
  subscription->is_paused = is_paused;
  if (subscription->task != NULL && subscription->list != &subscription->news->setbacks)
    DFRT_MOVE_TO(subscription, is_paused ? &subscription->news->openings : NULL);
}

dfrt_subscription* dfrt_news_take_setback(dfrt_news* news) {
  dfrt_subscription* subscription = dfrt_list_first(&news->setbacks);
  if (subscription != NULL) DFRT_MOVE_TO(subscription, subscription->is_paused ? &news->openings : NULL);
  return subscription;
}

void dfrt_note_setback(const dfrt_task* task) {
  dfrt_subscription* subscription = task != NULL ? task->subscription : NULL;
  if (subscription == NULL || subscription->list == &subscription->news->setbacks) return;
  DFRT_MOVE_TO(subscription, &subscription->news->setbacks);
  dfrt_mark_stage(task->stage);
}

void dfrt_note_opening(const dfrt_task* task) {
  dfrt_subscription* subscription = task != NULL ? task->subscription : NULL;
  if (subscription == NULL || !subscription->is_paused ||
      subscription->list == &subscription->news->setbacks ||
      subscription->list == &subscription->news->openings)
    return;
  DFRT_MOVE_TO(subscription, &subscription->news->openings);
  dfrt_mark_stage(task->stage);
}
