// The files in the folder of -o. A result is committed in three steps: its files are written under draft
// names, they are renamed, and its line is appended to the index. After a kill, the next run removes what has
// no line.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "npy.h"
#include "results.h"

#define DRAFT ".dflowc-draft-"
#define RESULT_NAME "^([0-9]{6}|[1-9][0-9]{6,18})(\\.[A-Za-z0-9_]+)*\\.(npy|json|bin)$"
// From this number on, a result's name has no leading zero, and looks like a user's, such as 202401.json.
#define FIRST_UNPADDED 100000

static bool report_file_error(const dfex_folder* folder, const char* verb, const char* name) {
  const int error = errno;
  char* path = dfex_format("%s/%s", folder->path, name);
  errno = error;
  dfex_report_file_error(verb, path);
  free(path);
  return false;
}

static bool make_folders(const char* path) {
  char* partial = dfex_format("%s/", path);
  bool is_made = true;
  for (char* slash = partial; is_made && (slash = strchr(slash + 1, '/')) != NULL;) {
    *slash = 0;
    is_made = mkdir(partial, 0777) == 0 || errno == EEXIST;
    *slash = '/';
  }
  free(partial);
  return is_made;
}

static uint64_t number_of(const char* name) { return strtoull(name, NULL, 10); }

static int by_number(const struct dirent** left, const struct dirent** right) {
  const uint64_t first = number_of((*left)->d_name), second = number_of((*right)->d_name);
  return (first > second) - (first < second);
}

static bool holds(const dfex_paths* names, const char* name) {
  for (size_t index = 0; index < names->count; index++) {
    if (strcmp(names->items[index], name) == 0) return true;
  }
  return false;
}

// A run wrote the files that the index lists, and those whose line a kill or a power cut may have lost.
static void choose_results(dfex_folder* folder, const dfex_paths* named) {
  dfex_paths users_endings = {0};
  for (size_t index = 0; index < named->count; index++) {
    const char *name = named->items[index], *ending = strchr(name, '.');
    const dfex_entry* entry = dfex_find_entry(folder, number_of(name));
    if (entry != NULL && holds(&entry->files, name)) {
      dfex_paths_add(&folder->results, dfex_format("%s", name));
    } else if ((entry != NULL || number_of(name) == 0) && !holds(&users_endings, ending)) {
      // No run wrote this file, so all with its ending are a user's, such as labels beside the results.
      dfex_paths_add(&users_endings, dfex_format("%s", ending));
    }
  }
  uint64_t highest = folder->entry_count > 0 ? folder->entries[folder->entry_count - 1].number : 0;
  for (size_t index = 0; index < named->count; index++) {
    const char* name = named->items[index];
    const uint64_t number = number_of(name);
    const bool may_be_result = number <= highest + 1 || (!folder->has_index && number < FIRST_UNPADDED);
    if (may_be_result && dfex_find_entry(folder, number) == NULL &&
        !holds(&users_endings, strchr(name, '.'))) {
      dfex_paths_add(&folder->results, dfex_format("%s", name));
      if (number > highest) highest = number;
    }
  }
  dfex_paths_clear(&users_endings);
}

static bool find_results(dfex_folder* folder) {
  struct dirent** children;
  const int count = scandir(folder->path, &children, NULL, by_number);
  if (count < 0) return report_file_error(folder, "read", "");
  regex_t pattern;
  if (regcomp(&pattern, RESULT_NAME, REG_EXTENDED | REG_NOSUB) != 0) dfex_need(NULL);
  for (int index = 0; index < count; free(children[index++])) {
    const char* name = children[index]->d_name;
    if (children[index]->d_type == DT_DIR) continue;
    if (strncmp(name, DRAFT, strlen(DRAFT)) == 0)
      dfex_paths_add(&folder->drafts, dfex_format("%s", name + strlen(DRAFT)));
    if (regexec(&pattern, name, 0, NULL, 0) == 0) dfex_paths_add(&folder->named, dfex_format("%s", name));
  }
  choose_results(folder, &folder->named);
  regfree(&pattern);
  free(children);
  return true;
}

bool dfex_open_folder(dfex_folder* folder) {
  if (make_folders(folder->path) &&
      (folder->descriptor = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) >= 0 &&
      flock(folder->descriptor, LOCK_EX | LOCK_NB) == 0) {
    return dfex_read_index(folder) && find_results(folder);
  }
  if (errno == EWOULDBLOCK) {
    dfex_report_error("misconfig.option",
                      "another run is writing to %s\n  hint: wait for it to end, or choose another folder",
                      folder->path);
  } else {
    dfex_report_file_error("write to", folder->path);
  }
  return false;
}

bool dfex_has_results(const dfex_folder* folder) {
  for (size_t index = 0; index < folder->entry_count; index++) {
    if (folder->entries[index].is_done) return true;
  }
  return folder->results.count > 0;
}

typedef struct file_id {
  uint64_t device, inode;
} file_id;

static int by_id(const void* left, const void* right) { return memcmp(left, right, sizeof(file_id)); }

bool dfex_spares_inputs(const dfex_folder* folder, const dfex_paths* inputs) {
  file_id* ids = dfex_need(calloc(folder->named.count + 1, sizeof *ids));
  size_t count = 0;
  struct stat status;
  for (size_t index = 0; index < folder->named.count; index++) {
    if (fstatat(folder->descriptor, folder->named.items[index], &status, 0) == 0)
      ids[count++] = (file_id){status.st_dev, status.st_ino};
  }
  qsort(ids, count, sizeof *ids, by_id);
  const char* threatened = NULL;
  for (size_t index = 0; count > 0 && threatened == NULL && index < inputs->count; index++) {
    if (stat(inputs->items[index], &status) == 0 &&
        bsearch(&(file_id){status.st_dev, status.st_ino}, ids, count, sizeof *ids, by_id) != NULL) {
      threatened = inputs->items[index];
    }
  }
  free(ids);
  if (threatened != NULL)
    dfex_report_error("misconfig.option",
                      "-o would overwrite the input %s\n  hint: write the results somewhere else",
                      threatened);
  return threatened == NULL;
}

typedef struct draft_name {
  char text[sizeof DRAFT + NAME_MAX];
} draft_name;

static const char* draft_of(const char* name, draft_name* draft) {
  snprintf(draft->text, sizeof draft->text, DRAFT "%s", name);
  return draft->text;
}

// Takes the name, and adds it to the drafts. NULL, with errno, where it fails.
static FILE* open_draft(dfex_folder* folder, char* name) {
  dfex_paths_add(&folder->drafts, name);
  const int descriptor = openat(folder->descriptor, draft_of(name, &(draft_name){""}),
                                O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  return descriptor >= 0 ? dfex_need(fdopen(descriptor, "wb")) : NULL;
}

static bool rename_draft(const dfex_folder* folder, const char* name) {
  return renameat(folder->descriptor, draft_of(name, &(draft_name){""}), folder->descriptor, name) == 0;
}

static void forget_drafts(dfex_folder* folder) {
  dfex_paths_clear(&folder->drafts);
  dfex_paths_clear(&folder->sizes);
}

void dfex_discard_drafts(dfex_folder* folder) {
  for (size_t index = 0; index < folder->drafts.count; index++)
    unlinkat(folder->descriptor, draft_of(folder->drafts.items[index], &(draft_name){""}), 0);
  forget_drafts(folder);
}

static bool start_index(dfex_folder* folder) {
  FILE* file = open_draft(folder, dfex_format(DFEX_INDEX));
  if (file == NULL) return false;
  for (size_t index = 0; index < folder->entry_count; index++) {
    if (folder->entries[index].is_kept) fputs(folder->entries[index].line, file);
  }
  folder->index_size = ftello(file);
  const bool is_written = !ferror(file);
  return fclose(file) == 0 && is_written && rename_draft(folder, DFEX_INDEX) &&
         (folder->index = openat(folder->descriptor, DFEX_INDEX, O_WRONLY | O_APPEND | O_CLOEXEC)) >= 0;
}

bool dfex_begin_results(dfex_folder* folder) {
  dfex_discard_drafts(folder);
  // The files go first, since only the old index tells them from a user's.
  for (size_t index = 0; index < folder->results.count; index++) {
    const char* name = folder->results.items[index];
    const dfex_entry* entry = dfex_find_entry(folder, number_of(name));
    if ((entry == NULL || !entry->is_kept) && unlinkat(folder->descriptor, name, 0) != 0 && errno != ENOENT)
      return report_file_error(folder, "remove", name);
  }
  const bool is_started = start_index(folder) || report_file_error(folder, "write", DFEX_INDEX);
  dfex_discard_drafts(folder);
  return is_started;
}

bool dfex_write_draft(dfex_folder* folder, const char* stem, const dflow_payload* payload) {
  const bool is_tensor = payload->type == DFLOW_MSG_TENSOR;
  char* name = dfex_format("%s.%s", stem, is_tensor ? "npy" : "bin");
  if (faccessat(folder->descriptor, name, F_OK, 0) == 0) {
    dfex_report_error("misconfig.option", "%s/%s is not a result, and would be replaced", folder->path, name);
    free(name);
    return false;
  }
  FILE* file = open_draft(folder, name);
  if (file == NULL) return report_file_error(folder, "write", name);
  const bool is_written = is_tensor ? dfex_npy_write(file, payload)
                                    : fwrite(payload->data, 1, payload->size, file) == payload->size;
  dfex_paths_add(&folder->sizes, dfex_format("%jd", (intmax_t)ftello(file)));
  return (fclose(file) == 0 && is_written) || report_file_error(folder, "write", name);
}

static bool append_line(dfex_folder* folder, const char* line) {
  const size_t size = strlen(line);
  for (size_t done = 0; done < size;) {
    const ssize_t written = write(folder->index, line + done, size - done);
    if (written < 0) {
      report_file_error(folder, "write", DFEX_INDEX);
      // If this fails too, the next run leaves the torn line out.
      if (ftruncate(folder->index, folder->index_size) != 0) report_file_error(folder, "shorten", DFEX_INDEX);
      return false;
    }
    done += (size_t)written;
  }
  folder->index_size += (off_t)size;
  return true;
}

static void take_back(dfex_folder* folder, size_t renamed) {
  while (renamed > 0) unlinkat(folder->descriptor, folder->drafts.items[--renamed], 0);
  dfex_discard_drafts(folder);
}

bool dfex_commit(dfex_folder* folder, uint64_t number, const dfex_origin* origin, const char* code,
                 const char* message) {
  if (code != NULL) dfex_discard_drafts(folder);
  size_t renamed = 0;
  while (renamed < folder->drafts.count && rename_draft(folder, folder->drafts.items[renamed])) renamed++;
  if (renamed < folder->drafts.count) {
    report_file_error(folder, "write", folder->drafts.items[renamed]);
    take_back(folder, renamed);
    return dfex_commit(folder, number, origin, dfex_last_error()->code, dfex_last_error()->message);
  }
  char* line = dfex_index_line(folder, number, origin, code, message);
  const bool is_recorded = append_line(folder, line);
  free(line);
  if (!is_recorded) take_back(folder, renamed);
  forget_drafts(folder);
  return is_recorded;
}
