// Refuses a CPU that lacks the instructions which the rest is compiled for. This file is compiled without
// them, and runs before every other initialiser of the program.
#include <cpuid.h>
#include <unistd.h>

enum { kExitTooLittle = 3 };

__attribute__((constructor(101))) static void require_avx2(void) {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C) != 0) return;
  static const char kRefusal[] =
      "attncheck: this CPU lacks AVX2, FMA or F16C; it takes an Intel Haswell (2013), an AMD Zen, or later. "
      "In a virtual machine, choose such a CPU model.\n";
  (void)!write(STDERR_FILENO, kRefusal, sizeof kRefusal - 1);
  _exit(kExitTooLittle);
}
