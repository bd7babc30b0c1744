/* A loader kills a process whose preloaded library lacks a symbol, and a container's libc may be musl or an old glibc.
 * So this library calls only what they all have: no fortified variants, no mknod or stat, no strtol. */
#pragma once
#undef _FORTIFY_SOURCE
#include <features.h>
#include <stdbool.h>

/* With no version: before glibc 2.34 it is in libdl, and a weak symbol that libc lacks is fatal if it has one. */
#if __GLIBC_PREREQ(2, 34)
__asm__(".symver dlsym,dlsym@");
#endif
#ifdef __x86_64__
__asm__(".symver memcpy,memcpy@GLIBC_2.2.5");
#endif

#define FIRST_PROCESS "first-process" /* as GITM_RUN_PID, with room for any process id */

/* States a fact in the spool. Async-signal-safe. */
void mark(const char *kind, const char *name);
bool is_process(const char *digits, int pid);

/* In a container runtime it takes this library out of LD_PRELOAD and returns true, if it returns at all. */
bool container_enter(char **argv);
