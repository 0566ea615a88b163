// Reads and writes the lines of index.jsonl. It reads only the compact JSON that dflowc itself writes.
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "results.h"

#define FORMAT_VERSION 1
#define START "{\"format_version\":"

// The length of the UTF-8 sequence that begins here, or 0 if there is none.
static size_t sequence_length(const unsigned char* text) {
  if (*text < 0x80) return 1;
  const size_t length = *text < 0xc2 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : *text < 0xf5 ? 4 : 0;
  // These bounds on the second byte exclude overlong forms, surrogates and what lies past U+10FFFF.
  const int low = *text == 0xe0 ? 0xa0 : *text == 0xf0 ? 0x90 : 0x80;
  const int high = *text == 0xed ? 0x9f : *text == 0xf4 ? 0x8f : 0xbf;
  if (text[1] < low || text[1] > high) return 0;
  for (size_t at = 2; at < length; at++) {
    if ((text[at] & 0xc0) != 0x80) return 0;
  }
  return length;
}

char* dfex_json_text(const char* text) {
  char *escaped = dfex_need(malloc(6 * strlen(text) + 1)), *end = escaped;
  for (const unsigned char* at = (const unsigned char*)text; *at != 0;) {
    const size_t length = sequence_length(at);
    if (length == 0 || *at < ' ' || *at == '"' || *at == '\\') {
      end += sprintf(end, "\\u%s%02x", length == 0 ? "dc" : "00", *at++);
    } else {
      end = mempcpy(end, at, length);
      at += length;
    }
  }
  *end = 0;
  return escaped;
}

// Takes `word`.
static void append_word(char** text, const char* separator, char* word) {
  char* longer = dfex_format("%s%s%s", *text, **text != 0 ? separator : "", word);
  free(*text);
  free(word);
  *text = longer;
}

dfex_origin dfex_origin_of(char* const* files, size_t count) {
  dfex_origin origin = {dfex_json_text(files[0]), dfex_json_text(""), dfex_json_text("")};
  for (size_t index = 0; index < count; index++) {
    char* real = realpath(files[index], NULL);
    append_word(&origin.path, " ", dfex_json_text(real != NULL ? real : files[index]));
    free(real);
    struct stat status;
    if (stat(files[index], &status) != 0) continue;
    // Unlike the time of modification, the time of the last change cannot be set back.
    append_word(&origin.digest, " ",
                dfex_format("%jd@%jd.%09ld@%ju", (intmax_t)status.st_size, (intmax_t)status.st_ctim.tv_sec,
                            status.st_ctim.tv_nsec, (uintmax_t)status.st_ino));
  }
  return origin;
}

void dfex_origin_free(dfex_origin* origin) {
  free(origin->source);
  free(origin->path);
  free(origin->digest);
}

char* dfex_index_line(const dfex_folder* folder, uint64_t number, const dfex_origin* origin, const char* code,
                      const char* message) {
  char* line;
  size_t size;
  FILE* text = dfex_need(open_memstream(&line, &size));
  fprintf(text, START "%d,\"number\":%" PRIu64 ",\"source\":\"%s\",\"outcome\":\"%s\",\"files\":{",
          FORMAT_VERSION, number, origin->source, code != NULL ? "failed" : "done");
  for (size_t index = 0; index < folder->drafts.count; index++)
    fprintf(text, "%s\"%s\":%s", index > 0 ? "," : "", folder->drafts.items[index],
            folder->sizes.items[index]);
  fprintf(text, "},\"graph\":\"%s\",\"path\":\"%s\",\"digest\":\"%s\"", folder->graph, origin->path,
          origin->digest);
  if (code != NULL) {
    char* escaped = dfex_json_text(message);
    fprintf(text, ",\"error\":{\"code\":\"%s\",\"message\":\"%s\"}", code, escaped);
    free(escaped);
  }
  fputs("}\n", text);
  return dfex_need(fclose(text) == 0 ? line : NULL);
}

// The string after `key`, or "". A key cannot be found inside a string, where each quote is escaped.
static char* string_after(const char* line, const char* key) {
  const char* start = strstr(line, key);
  start = start != NULL ? start + strlen(key) : "";
  const char* end = start;
  while (*end != 0 && *end != '"') end += *end == '\\' && end[1] != 0 ? 2 : 1;
  return dfex_need(strndup(start, (size_t)(end - start)));
}

static void read_files(const dfex_folder* folder, const char* at, dfex_entry* entry) {
  char name[256];
  intmax_t size;
  for (int length; sscanf(at, "\"%255[^\"/]\":%18jd%n", name, &size, &length) == 2;) {
    struct stat status;
    entry->is_complete &= fstatat(folder->descriptor, name, &status, 0) == 0 && status.st_size == size;
    dfex_paths_add(&entry->files, dfex_format("%s", name));
    at += length + (at[length] == ',');
  }
  entry->is_complete &= *at == '}';
}

static void add_entry(dfex_folder* folder, const char* line, uint64_t number) {
  static const char files_key[] = ",\"files\":{";
  const char* files = strstr(line, files_key);
  if (files == NULL || strcmp(line + strlen(line) - 2, "}\n") != 0) return;
  folder->entries = dfex_grow(folder->entries, folder->entry_count, sizeof *folder->entries);
  dfex_entry* entry = &folder->entries[folder->entry_count++];
  const bool is_done = strstr(line, ",\"outcome\":\"done\"") != NULL;
  *entry = (dfex_entry){.line = dfex_format("%s", line),
                        .number = number,
                        .is_done = is_done,
                        .is_complete = is_done,
                        .graph = string_after(line, ",\"graph\":\""),
                        .origin = {string_after(line, ",\"source\":\""), string_after(line, ",\"path\":\""),
                                   string_after(line, ",\"digest\":\"")}};
  read_files(folder, files + strlen(files_key), entry);
}

static int by_number(const void* left, const void* right) {
  const uint64_t first = ((const dfex_entry*)left)->number, second = ((const dfex_entry*)right)->number;
  return (first > second) - (first < second);
}

dfex_entry* dfex_find_entry(const dfex_folder* folder, uint64_t number) {
  const dfex_entry wanted = {.number = number};
  return folder->entry_count > 0
             ? bsearch(&wanted, folder->entries, folder->entry_count, sizeof wanted, by_number)
             : NULL;
}

// False after an error, which it has reported.
static bool read_lines(dfex_folder* folder, FILE* file, const char* path) {
  char start[sizeof START - 1];
  const size_t size = fread(start, 1, sizeof start, file);
  if (memcmp(start, START, size) != 0) {
    dfex_report_error(
        "misconfig.option",
        "%s is not an index of results, and -o would replace it\n  hint: move it, or choose another folder",
        path);
    return false;
  }
  rewind(file);
  char* line = NULL;
  unsigned version = FORMAT_VERSION;
  for (size_t room = 0; version <= FORMAT_VERSION && getline(&line, &room, file) > 0;) {
    uint64_t number;
    if (sscanf(line, START "%9u,\"number\":%18" SCNu64, &version, &number) == 2)
      add_entry(folder, line, number);
  }
  free(line);
  if (ferror(file)) dfex_report_file_error("read", path);
  if (version > FORMAT_VERSION)
    dfex_report_error("misconfig.version",
                      "%s has format_version %u; the newest that this dflow-exec knows is %d", path, version,
                      FORMAT_VERSION);
  return !ferror(file) && version <= FORMAT_VERSION;
}

bool dfex_read_index(dfex_folder* folder) {
  char* path = dfex_format("%s/" DFEX_INDEX, folder->path);
  FILE* file = fopen(path, "re");
  folder->has_index = file != NULL;
  const bool is_read = file != NULL ? read_lines(folder, file, path) : errno == ENOENT;
  if (file == NULL && !is_read) dfex_report_file_error("read", path);
  if (file != NULL) fclose(file);
  free(path);
  if (folder->entry_count > 0)
    qsort(folder->entries, folder->entry_count, sizeof *folder->entries, by_number);
  return is_read;
}
