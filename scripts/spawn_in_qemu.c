// Preloaded into an emulated attncheck, so that it starts its workers in the emulator without binfmt_misc.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>

// The emulator is not an Arm program. It sets the variable again for the one that it runs.
__attribute__((constructor)) static void forget_preload(void) { unsetenv("LD_PRELOAD"); }

int posix_spawnp(pid_t* id, const char* file, const posix_spawn_file_actions_t* files,
                 const posix_spawnattr_t* attributes, char* const arguments[], char* const environment[]) {
  size_t count = 0;
  while (arguments[count] != NULL) ++count;
  char* emulated[count + 2];
  emulated[0] = "qemu-aarch64";
  emulated[1] = (char*)file;
  memcpy(emulated + 2, arguments + 1, count * sizeof *arguments);
  __typeof__(posix_spawnp)* const spawn = dlsym(RTLD_NEXT, "posix_spawnp");
  return spawn(id, emulated[0], files, attributes, emulated, environment);
}
