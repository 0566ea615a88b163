// Looks into a library before dlopen() does, for the two cases in which loading it would kill the program.
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "exec.h"

#define RUNTIME_PREFIX "libasan.so"
#define LONGEST_NAME 63

static bool read_at(int file, void* target, size_t size, uint64_t offset) {
  return pread(file, target, size, (off_t)offset) == (ssize_t)size;
}

static bool read_section(int file, const Elf64_Ehdr* header, uint32_t index, Elf64_Shdr* section) {
  return index < header->e_shnum &&
         read_at(file, section, sizeof *section, header->e_shoff + index * sizeof *section);
}

// The name of the ASan runtime that the library needs. NULL for none, or for damage, which dlopen() reports.
static char* find_runtime(int file, const Elf64_Ehdr* header) {
  Elf64_Shdr section, names;
  for (uint32_t index = 0; read_section(file, header, index, &section); index++) {
    if (section.sh_type != SHT_DYNAMIC || !read_section(file, header, section.sh_link, &names)) continue;
    Elf64_Dyn entry;
    for (uint64_t at = 0; at < section.sh_size && read_at(file, &entry, sizeof entry, section.sh_offset + at);
         at += sizeof entry) {
      char name[LONGEST_NAME + 1] = "";
      if (entry.d_tag == DT_NEEDED && read_at(file, name, LONGEST_NAME, names.sh_offset + entry.d_un.d_val) &&
          strncmp(name, RUNTIME_PREFIX, strlen(RUNTIME_PREFIX)) == 0)
        return dfex_format("%s", name);
    }
  }
  return NULL;
}

static void prepend(const char* variable, const char* value) {
  const char* old = getenv(variable);
  char* joined = dfex_format("%s:%s", value, old != NULL ? old : "");
  if (setenv(variable, joined, 1) != 0) dfex_need(NULL);
  free(joined);
}

// AddressSanitizer ends a process that did not load its runtime first, so dflow-exec starts again with it
// preloaded. compiler/build/sanitizer.py does the same for Python.
static void restart_with(const char* runtime, const char* library, char** arguments) {
  const char* preloaded = getenv("LD_PRELOAD");
  if (preloaded != NULL && strstr(preloaded, runtime) != NULL)
    DFEX_DIE("build.plugin_missing", "%s needs %s, which is not installed", library, runtime);
  // The runtime looks for the C++ library once, as it starts, and without it dies at the first throw.
  prepend("LD_PRELOAD", "libstdc++.so.6");
  prepend("LD_PRELOAD", runtime);
  // Leaks are looked for at exit, when the library that could name their lines is unloaded.
  prepend("ASAN_OPTIONS", "detect_leaks=0");
  execv("/proc/self/exe", arguments);
  DFEX_DIE("build.load", "cannot start again with %s preloaded: %s", runtime, strerror(errno));
}

void dfex_prepare_library(const char* library, char** arguments) {
  const int file = open(library, O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  Elf64_Ehdr header;
  struct stat status;
  const bool is_elf =
      read_at(file, &header, sizeof header, 0) && memcmp(header.e_ident, ELFMAG, SELFMAG) == 0;
  // dlopen() dies of SIGBUS on a library that is cut short. Linkers put the table of sections last, so a file
  // that holds all of that table is whole. Any other fault is left for dlopen() to report.
  if (is_elf && fstat(file, &status) == 0 &&
      (uint64_t)status.st_size < header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize)
    DFEX_DIE("io.parse", "%s is cut short\n  hint: build the bundle again, or copy it again", library);
  const char* runtime =
      is_elf && dlsym(RTLD_DEFAULT, "__asan_init") == NULL ? find_runtime(file, &header) : NULL;
  close(file);
  if (runtime != NULL) restart_with(runtime, library, arguments);
}
