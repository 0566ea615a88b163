// Lists of paths, and the files of -i.
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "exec.h"
#include "npy.h"

void* dfex_grow(void* items, size_t count, size_t item_size) {
  // The room doubles whenever the count reaches a power of two.
  return (count & (count - 1)) == 0 ? dfex_need(reallocarray(items, count > 0 ? 2 * count : 1, item_size))
                                    : items;
}

void dfex_paths_add(dfex_paths* paths, char* path) {
  paths->items = dfex_grow(paths->items, paths->count, sizeof path);
  paths->items[paths->count++] = path;
}

void dfex_paths_clear(dfex_paths* paths) {
  while (paths->count > 0) free(paths->items[--paths->count]);
  free(paths->items);
  paths->items = NULL;
}

static int is_npy(const struct dirent* entry) {
  const char* ending = strrchr(entry->d_name, '.');
  return entry->d_name[0] != '.' && ending != NULL && strcasecmp(ending, ".npy") == 0;
}

bool dfex_add_inputs(dfex_paths* files, const char* path) {
  struct dirent** entries;
  const int count = scandir(path, &entries, is_npy, versionsort);
  if (count < 0 && errno == ENOTDIR) {
    dfex_paths_add(files, dfex_format("%s", path));
    return true;
  }
  if (count < 0) dfex_report_file_error("read", path);
  if (count == 0) dfex_report_error("io.file_not_found", "%s holds no .npy file", path);
  for (int index = 0; index < count; index++) {
    dfex_paths_add(files, dfex_format("%s/%s", path, entries[index]->d_name));
    free(entries[index]);
  }
  if (count >= 0) free(entries);
  return count > 0;
}

dflow_msg* dfex_read_input(const char* path, dfrt_pool* pool) {
  FILE* file = fopen(path, "rbe");
  if (file == NULL) {
    dfex_report_file_error("read", path);
    return NULL;
  }
  dfex_problem problem;
  dflow_msg* msg = dfex_npy_read(file, pool, &problem);
  if (msg == NULL) dfex_report_error(problem.code, "cannot read %s: %s", path, problem.text);
  fclose(file);
  return msg;
}
