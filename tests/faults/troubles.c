/* Preloaded. Sets the wall clock forward by the seconds in the file TROUBLE_CLOCK names, and makes open() of a path
 * with "hung-mount" in it never return. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    char text[32] = "";
    int fd = clock == CLOCK_REALTIME && getenv("TROUBLE_CLOCK") ? open(getenv("TROUBLE_CLOCK"), O_RDONLY | O_CLOEXEC) : -1;
    if (fd >= 0 && read(fd, text, sizeof text - 1) > 0) now->tv_sec += atol(text);
    if (fd >= 0) close(fd);
    return result;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    while (strstr(path, "hung-mount")) pause();
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
int open(const char *path, int flags, ...) __attribute__((alias("open64")));
