// --resume: matches the inputs with the index of earlier runs.
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "results.h"

#define REFUSE(format, ...)                                                                 \
  (dfex_report_error("misconfig.option",                                                    \
                     "cannot resume: " format                                               \
                     "\n  hint: use --overwrite to start afresh, or choose another folder", \
                     __VA_ARGS__),                                                          \
   false)

bool dfex_is_resumable(const dfrt_graph_desc* graph) {
  for (uint32_t index = 0; index < graph->call_count; index++) {
    const dfrt_stage_kind kind = graph->calls[index].kind;
    const dfrt_node_desc* node = &graph->nodes[graph->calls[index].node];
    if (kind == DFRT_SOURCE || kind == DFRT_WINDOW)
      return REFUSE("%s is a %s, so a result does not belong to one input", node->name,
                    kind == DFRT_SOURCE ? "source" : "window");
    if (node->factory != NULL && strcmp(node->factory, "_BuiltIn_VideoFileSink") == 0)
      return REFUSE("%s would write its file again, without the frames that are skipped", node->name);
  }
  return true;
}

// The ways in which an input can agree with an entry, the closest first.
typedef enum agreement { SAME_FILE, SAME_NAME_IN_A_MOVED_FOLDER, SAME_PLACE, AGREEMENT_COUNT } agreement;

static char* key_of(const dfex_origin* origin, agreement how) {
  return dfex_format("%s\n%s", how == SAME_NAME_IN_A_MOVED_FOLDER ? origin->source : origin->path,
                     how == SAME_PLACE ? "" : origin->digest);
}

// Gives each transaction that has no entry yet the first unclaimed one that agrees with it.
static void match(dfex_folder* folder, agreement how, const dfex_origin* origins, size_t count,
                  dfex_entry** matches) {
  struct hsearch_data table = {0};
  dfex_paths keys = {0};
  ENTRY* slot;
  if (!hcreate_r(2 * folder->entry_count + 1, &table)) dfex_need(NULL);
  for (size_t index = folder->entry_count; index-- > 0;) {
    dfex_entry* entry = &folder->entries[index];
    if (entry->is_claimed || (how != SAME_PLACE && !entry->is_complete)) continue;
    dfex_paths_add(&keys, key_of(&entry->origin, how));
    if (!hsearch_r((ENTRY){keys.items[keys.count - 1], NULL}, ENTER, &slot, &table)) dfex_need(NULL);
    entry->next_match = slot->data;
    slot->data = entry;
  }
  for (size_t index = 0; index < count; index++) {
    if (matches[index] != NULL) continue;
    char* key = key_of(&origins[index], how);
    if (hsearch_r((ENTRY){key, NULL}, FIND, &slot, &table) && slot->data != NULL) {
      dfex_entry* entry = matches[index] = slot->data;
      slot->data = entry->next_match;
      entry->is_claimed = true;
      entry->is_kept = how != SAME_PLACE;
    }
    free(key);
  }
  hdestroy_r(&table);
  dfex_paths_clear(&keys);
}

static bool can_resume(const dfex_folder* folder, const dfex_paths* inputs) {
  if (folder->results.count > 0 && !folder->has_index)
    return REFUSE("%s has no " DFEX_INDEX " to say which inputs its results are of", folder->path);
  for (size_t index = 0; index < folder->entry_count; index++) {
    const dfex_entry* entry = &folder->entries[index];
    if (entry->is_done && strcmp(entry->graph, folder->graph) != 0)
      return REFUSE("%s holds results of %s, and this is %s", folder->path, entry->graph, folder->graph);
  }
  for (size_t index = 0; index < inputs->count; index++) {
    struct stat status;
    if (stat(inputs->items[index], &status) == 0 && !S_ISREG(status.st_mode))
      return REFUSE("%s is not a regular file, so it cannot be compared with what was read before",
                    inputs->items[index]);
  }
  return true;
}

static bool is_taken(const dfex_folder* folder, uint64_t number) {
  const dfex_entry* entry = dfex_find_entry(folder, number);
  return entry != NULL && (entry->is_kept || entry->is_claimed);
}

bool dfex_plan_resume(dfex_folder* folder, const dfex_paths* inputs, size_t count, uint64_t* numbers) {
  if (!can_resume(folder, inputs)) return false;
  const size_t width = count > 0 ? inputs->count / count : 0;
  dfex_origin* origins = dfex_need(calloc(count + 1, sizeof *origins));
  dfex_entry** matches = dfex_need(calloc(count + 1, sizeof *matches));
  for (size_t index = 0; index < count; index++)
    origins[index] = dfex_origin_of(&inputs->items[index * width], width);
  for (agreement how = SAME_FILE; how < AGREEMENT_COUNT; how++) match(folder, how, origins, count, matches);
  // The results of inputs that are no longer given stay.
  for (size_t index = 0; index < folder->entry_count; index++) {
    dfex_entry* entry = &folder->entries[index];
    if (!entry->is_claimed) entry->is_kept = entry->is_complete;
  }
  uint64_t next = 1;
  for (size_t index = 0; index < count; index++) {
    while (is_taken(folder, next)) next++;
    numbers[index] = matches[index] == NULL ? next++ : matches[index]->is_kept ? 0 : matches[index]->number;
    dfex_origin_free(&origins[index]);
  }
  free(origins);
  free(matches);
  return true;
}
