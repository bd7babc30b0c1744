/* Private versions of the functions that glibc 2.17 lacks, for x86-64. It includes no header that declares them,
 * since those differ by release. */
#include <stdarg.h>
#include <stddef.h>
#include <sys/syscall.h>

#define AT_FDCWD (-100)

long syscall(long number, ...);

int stat(const char *path, void *out) { return syscall(SYS_stat, path, out); }
int lstat(const char *path, void *out) { return syscall(SYS_lstat, path, out); }
int fstat(int fd, void *out) { return syscall(SYS_fstat, fd, out); }
int fstatat(int fd, const char *path, void *out, int flags) { return syscall(SYS_newfstatat, fd, path, out, flags); }
int mknod(const char *path, unsigned mode, unsigned long device) {
    return syscall(SYS_mknodat, AT_FDCWD, path, mode, device);
}
long getrandom(void *out, size_t size, unsigned flags) { return syscall(SYS_getrandom, out, size, flags); }

/* From 2.38 the headers rename these, to versions that also read "0b" numbers. */
#define AS_BEFORE(type, name)              \
    type name(const char *, char **, int); \
    type __isoc23_##name(const char *text, char **end, int base) { return name(text, end, base); }
AS_BEFORE(long, strtol)
AS_BEFORE(unsigned long, strtoul)
AS_BEFORE(long long, strtoll)
AS_BEFORE(unsigned long long, strtoull)

int __isoc99_vsscanf(const char *, const char *, va_list);
int __isoc23_sscanf(const char *text, const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    int count = __isoc99_vsscanf(text, format, rest);
    va_end(rest);
    return count;
}

/* Before 2.34 this runs a program's constructors only through `init`, which newer start-up code leaves null. So the
 * launcher must have none. */
int first_start_main(void *, int, char **, void *, void *, void *, void *);
__asm__(".symver first_start_main, __libc_start_main@GLIBC_2.2.5");
int __wrap___libc_start_main(void *entry, int argc, char **argv, void *init, void *fini, void *loader_fini, void *stack) {
    return first_start_main(entry, argc, argv, init, fini, loader_fini, stack);
}
