// How much memory and CPU this process may use: the machine's, unless its cgroup or an ancestor allows less.
//
// /proc/self/cgroup gives the process's path in each hierarchy, and /proc/self/mountinfo says where that
// hierarchy is mounted and which part of it the mount shows. A container without a cgroup namespace needs
// both, since its path is the host's while its mount begins at the container. Nothing is cached, because a
// container can be resized while it runs.
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/resources.h"

#define STANDARD_MOUNT "/sys/fs/cgroup"

// The process's place in one hierarchy.
typedef struct cgroup {
  bool is_v2;
  char folder[PATH_MAX];
  size_t mount_length;  // how much of `folder` is the mount point, above which nothing can be seen
} cgroup;

static FILE* open_in(const char* folder, const char* name) {
  char path[PATH_MAX];
  return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

// Whether a list such as "cpu,cpuacct" has this item.
static bool has_item(const char* list, const char* item) {
  for (size_t length; *list != '\0'; list += length + (list[length] == ',')) {
    length = strcspn(list, ",");
    if (length == strlen(item) && strncmp(list, item, length) == 0) return true;
  }
  return false;
}

// mountinfo writes a space, a tab, a newline or a backslash in a path as three octal digits, like "\040".
static char* unescape(char* path) {
  char* to = path;
  for (const char* from = path; *from != '\0'; to++) {
    const bool is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
    *to = is_escape ? (char)((from[1] - '0') * 64 + (from[2] - '0') * 8 + (from[3] - '0')) : *from;
    from += is_escape ? 4 : 1;
  }
  *to = '\0';
  return path;
}

// The rest of `path` after the folder `top`, or NULL if it is not inside that folder.
static const char* path_below(const char* top, const char* path) {
  const size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
  if (strncmp(top, path, length) != 0 || (path[length] != '/' && path[length] != '\0')) return NULL;
  // The kernel writes "/../x" for a process that has been moved out of its cgroup namespace.
  const char* rest = path + length;
  return strncmp(rest, "/../", 4) == 0 || strcmp(rest, "/..") == 0 ? NULL : rest;
}

static bool set_folder(cgroup* group, const char* root, const char* mount, const char* rest) {
  group->mount_length = strlen(root) + strlen(mount);
  return rest != NULL && snprintf(group->folder, PATH_MAX, "%s%s%s", root, mount, rest) < PATH_MAX;
}

// A line is "ID PARENT DEVICE TOP MOUNT OPTIONS [TAGS...] - TYPE SOURCE CONTROLLERS".
static bool try_mount(cgroup* group, const char* root, char* line, const char* controller, const char* path) {
  char* tail = strstr(line, group->is_v2 ? " - cgroup2 " : " - cgroup ");
  if (tail == NULL) return false;
  tail[strcspn(tail, "\n")] = '\0';
  if (!group->is_v2 && !has_item(strrchr(tail, ' ') + 1, controller)) return false;
  for (int field = 0; field < 3; field++) strsep(&line, " ");
  char* top = strsep(&line, " ");
  char* mount = strsep(&line, " ");
  // A mount that a later one covers is still listed, and the folder is then not there.
  return mount != NULL && set_folder(group, root, unescape(mount), path_below(unescape(top), path)) &&
         access(group->folder, F_OK) == 0;
}

static bool find_folder(cgroup* group, const char* root, const char* controllers, const char* controller,
                        const char* path) {
  bool is_found = false;
  FILE* mounts = open_in(root, "proc/self/mountinfo");
  char* line = NULL;
  for (size_t size = 0; mounts != NULL && !is_found && getline(&line, &size, mounts) > 0;)
    is_found = try_mount(group, root, line, controller, path);
  free(line);
  if (mounts != NULL) fclose(mounts);
  if (is_found) return true;

  // A sandbox may show the cgroup files without listing a mount that has them.
  char mount[PATH_MAX];
  snprintf(mount, sizeof mount, STANDARD_MOUNT "/%s", controllers);
  if (set_folder(group, root, mount, "") && access(group->folder, F_OK) != 0)
    snprintf(mount, sizeof mount, STANDARD_MOUNT "/%s", controller);
  return set_folder(group, root, mount, path_below("/", path));
}

// The least that `read_limit` gives for the process's cgroup and its ancestors, or INFINITY.
static double tightest_limit(const char* root, const char* controller, double (*read_limit)(const cgroup*)) {
  FILE* memberships = open_in(root, "proc/self/cgroup");
  if (memberships == NULL) return INFINITY;
  double least = INFINITY;
  char* line = NULL;
  // A line is "ID:CONTROLLERS:PATH", and v2's has no controllers. A hybrid system has both kinds, and only
  // the hierarchy that owns the controller has its files.
  for (size_t size = 0; getline(&line, &size, memberships) > 0;) {
    line[strcspn(line, "\n")] = '\0';
    char* path = line;
    strsep(&path, ":");
    const char* controllers = strsep(&path, ":");
    if (path == NULL) continue;
    cgroup group = {.is_v2 = *controllers == '\0'};
    if (!group.is_v2 && !has_item(controllers, controller)) continue;
    if (!find_folder(&group, root, controllers, controller, path)) continue;
    for (char* end = strchr(group.folder, '\0'); end != NULL;
         end = strrchr(group.folder + group.mount_length, '/')) {
      *end = '\0';
      const double limit = read_limit(&group);
      if (limit < least) least = limit;
    }
  }
  free(line);
  fclose(memberships);
  return least;
}

// The first positive number that `format` finds in a line of the file. Without one, as for "max" or -1, there
// is no limit, and it gives INFINITY.
__attribute__((format(scanf, 3, 0))) static double read_number(const cgroup* group, const char* name,
                                                               const char* format) {
  FILE* file = open_in(group->folder, name);
  if (file == NULL) return INFINITY;
  long long number = 0;
  for (char line[128]; number <= 0 && fgets(line, sizeof line, file) != NULL;) sscanf(line, format, &number);
  fclose(file);
  return number > 0 ? (double)number : INFINITY;
}

static double read_memory_limit(const cgroup* group) {
  const double hard = read_number(group, group->is_v2 ? "memory.max" : "memory.limit_in_bytes", "%lld");
  // Above memory.high, the kernel all but stops a process. v1's statistics count the ancestors that a
  // container cannot see, and are slow to read, so only the topmost are read.
  double other = INFINITY;
  if (group->is_v2) {
    other = read_number(group, "memory.high", "%lld");
  } else if (group->folder[group->mount_length] == '\0') {
    other = read_number(group, "memory.stat", "hierarchical_memory_limit %lld");
  }
  return other < hard ? other : hard;
}

static double read_cpu_quota(const cgroup* group) {
  const double quota = read_number(group, group->is_v2 ? "cpu.max" : "cpu.cfs_quota_us", "%lld");
  if (isinf(quota)) return INFINITY;
  const double period = group->is_v2 ? read_number(group, "cpu.max", "%*s %lld")
                                     : read_number(group, "cpu.cfs_period_us", "%lld");
  return isinf(period) ? INFINITY : quota / period;
}

uint64_t dfrt_usable_memory(const char* root) {
  const uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
  const double limit = tightest_limit(root, "memory", read_memory_limit);
  return limit < (double)physical ? (uint64_t)limit : physical;
}

uint64_t dfrt_default_memory_limit(void) { return dfrt_usable_memory("") / 2; }

dfrt_cpus dfrt_usable_cpus(const char* root) {
  cpu_set_t allowed;
  // It fails only on a machine with more cores than the set holds.
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  dfrt_cpus cpus = {.count = (uint32_t)cores, .quota = tightest_limit(root, "cpu", read_cpu_quota)};
  cpus.is_rationed = cpus.quota < cores;
  if (cpus.is_rationed) cpus.count = (uint32_t)cpus.quota + ((uint32_t)cpus.quota < cpus.quota);
  return cpus;
}
