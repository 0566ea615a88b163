// The folder of -o: its index, its files and resuming. dflowc/_cli/result_folder.py keeps the same rules, and
// docs/cli.md describes them.
#pragma once

#include "exec.h"

#define DFEX_INDEX "index.jsonl"

// What a line of the index says of its input. Each is the text of a JSON string, without the quotes.
typedef struct dfex_origin {
  char* source;
  char* path;
  char* digest;
} dfex_origin;

// A line of an earlier run.
typedef struct dfex_entry {
  char* line;
  uint64_t number;
  bool is_done;
  bool is_complete;  // done, and its files are as large as they were written
  bool is_claimed;   // by an input of this run
  bool is_kept;
  char* graph;
  dfex_origin origin;
  dfex_paths files;
  struct dfex_entry* next_match;
} dfex_entry;

typedef struct dfex_folder {
  const char* path;
  char* graph;  // as JSON text
  int descriptor, index;
  off_t index_size;
  bool has_index;
  dfex_entry* entries;  // sorted by number
  size_t entry_count;
  dfex_paths results;  // the names of earlier runs' files
  dfex_paths named;    // those and any others with such a name
  dfex_paths drafts;   // the files of the result being written, by their final names
  dfex_paths sizes;    // and their sizes, as text
} dfex_folder;

// index.c
// The text of a JSON string. A byte that is not UTF-8 becomes the surrogate that Python reads it as.
char* dfex_json_text(const char* text);
// Describes the input files of one transaction.
dfex_origin dfex_origin_of(char* const* files, size_t count);
void dfex_origin_free(dfex_origin* origin);
// Fills `entries`, leaving out torn and damaged lines. Reports a file that is no index.
bool dfex_read_index(dfex_folder* folder);
// The index line for the folder's drafts; or, with a `code`, for a failure.
char* dfex_index_line(const dfex_folder* folder, uint64_t number, const dfex_origin* origin, const char* code,
                      const char* message);
dfex_entry* dfex_find_entry(const dfex_folder* folder, uint64_t number);

// folder.c. Each reports an error where it fails.
// Makes the folder, locks it until the program ends, and finds the earlier results. It changes no file.
bool dfex_open_folder(dfex_folder* folder);
bool dfex_has_results(const dfex_folder* folder);
// False, with an error, if an input is one of the earlier results.
bool dfex_spares_inputs(const dfex_folder* folder, const dfex_paths* inputs);
// Removes the earlier results, but for those of kept entries.
bool dfex_begin_results(dfex_folder* folder);
// Adds a file, named `stem` and an ending, to the result being written.
bool dfex_write_draft(dfex_folder* folder, const char* stem, const dflow_payload* payload);
void dfex_discard_drafts(dfex_folder* folder);
// Gives the drafts their names and appends their line; or, with a `code`, discards them and records the
// failure. False if the index cannot be written, which leaves nothing of this result.
bool dfex_commit(dfex_folder* folder, uint64_t number, const dfex_origin* origin, const char* code,
                 const char* message);

// resume.c
// False, with an error, if leaving out some inputs would change what the graph makes of the others.
bool dfex_is_resumable(const dfrt_graph_desc* graph);
// Marks the entries to keep, and sets the number of each of `count` transactions: 0 for one to skip.
bool dfex_plan_resume(dfex_folder* folder, const dfex_paths* inputs, size_t count, uint64_t* numbers);
