// Inputs and results as files.
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "exec.h"
#include "npy.h"

static void add(dfex_paths* files, char* path) {
  files->items = dfex_need(reallocarray(files->items, files->count + 1, sizeof path));
  files->items[files->count++] = path;
}

static int is_npy(const struct dirent* entry) {
  const char* ending = strrchr(entry->d_name, '.');
  return entry->d_name[0] != '.' && ending != NULL && strcasecmp(ending, ".npy") == 0;
}

bool dfex_add_inputs(dfex_paths* files, const char* path) {
  struct dirent** entries;
  const int count = scandir(path, &entries, is_npy, versionsort);
  if (count < 0 && errno == ENOTDIR) {
    add(files, dfex_format("%s", path));
    return true;
  }
  if (count < 0) dfex_complain_of_file("read", path);
  if (count == 0) dfex_complain("io.file_not_found", "%s holds no .npy file", path);
  for (int index = 0; index < count; index++) {
    add(files, dfex_format("%s/%s", path, entries[index]->d_name));
    free(entries[index]);
  }
  if (count >= 0) free(entries);
  return count > 0;
}

dflow_msg* dfex_read_input(const char* path, dfrt_pool* pool) {
  FILE* file = fopen(path, "rbe");
  if (file == NULL) {
    dfex_complain_of_file("read", path);
    return NULL;
  }
  dfex_problem problem;
  dflow_msg* msg = dfex_npy_read(file, pool, &problem);
  if (msg == NULL) dfex_complain(problem.code, "cannot read %s: %s", path, problem.text);
  fclose(file);
  return msg;
}

bool dfex_spares_inputs(const char* folder, const dfex_paths* files) {
  for (size_t index = 0; index < files->count; index++) {
    const char *path = files->items[index], *name = basename(path);
    const size_t digits = strspn(name, "0123456789");
    if (digits < 6 || name[digits] != '.') continue;
    char* twin = dfex_format("%s/%s", folder, name);
    struct stat input, result;
    const bool is_same = stat(path, &input) == 0 && stat(twin, &result) == 0 &&
                         input.st_dev == result.st_dev && input.st_ino == result.st_ino;
    free(twin);
    if (!is_same) continue;
    dfex_complain("misconfig.option",
                  "-o would overwrite the input %s\n  hint: write the results somewhere else", path);
    return false;
  }
  return true;
}

bool dfex_make_folder(const char* path) {
  char* partial = dfex_format("%s/", path);
  bool is_made = true;
  for (char* slash = partial; is_made && (slash = strchr(slash + 1, '/')) != NULL;) {
    *slash = 0;
    is_made = mkdir(partial, 0777) == 0 || errno == EEXIST;
    *slash = '/';
  }
  struct stat status;
  if (!(is_made = is_made && stat(partial, &status) == 0)) dfex_complain_of_file("write to", path);
  free(partial);
  return is_made;
}

static void write_file(const dflow_payload* payload, const char* stem) {
  const bool is_tensor = payload->type == DFLOW_MSG_TENSOR;
  char* path = dfex_format("%s.%s", stem, is_tensor ? "npy" : "bin");
  FILE* file = fopen(path, "wbe");
  const bool is_written =
      file != NULL && (is_tensor ? dfex_npy_write(file, payload)
                                 : fwrite(payload->data, 1, payload->size, file) == payload->size);
  if ((file != NULL && fclose(file) != 0) || !is_written) dfex_complain_of_file("write", path);
  free(path);
}

void dfex_write_result(const dflow_msg* msg, const char* stem) {
  const dflow_payload* payload = &msg->payload;
  if (payload->type == DFLOW_MSG_TENSOR_LIST) {
    fputs("[", stdout);
    for (size_t index = 0; index < dfrt_msg_item_count(msg); index++) {
      char* item_stem = stem != NULL ? dfex_format("%s.%zu", stem, index) : NULL;
      fputs(index > 0 ? ", " : "", stdout);
      dfex_write_result(dfrt_msg_item(msg, index), item_stem);
      free(item_stem);
    }
    fputs("]", stdout);
    return;
  }
  if (payload->type == DFLOW_MSG_TENSOR) {
    printf("%s[", dfrt_dtype_name(payload->dtype));
    for (int32_t axis = 0; axis < payload->rank; axis++)
      printf("%s%" PRId64, axis > 0 ? " " : "", payload->shape[axis]);
    fputs("]", stdout);
  } else {
    printf("%" PRIu64 " bytes", payload->size);
  }
  if (stem != NULL && payload->data != NULL) write_file(payload, stem);
}
