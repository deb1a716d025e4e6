/* Each macro prints one line: the source of a check, and what came of it. The test compares the
 * lines of a unikernel with those that Linux gives, so nothing printed may vary from run to run. */
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Makes a system call, and prints its result or its error. */
#define CALL(name, ...) \
    report(#name "(" #__VA_ARGS__ ")", syscall(SYS_##name, ##__VA_ARGS__), 1)
/* The same for a call whose result varies, such as an address. It prints "ok" for any. */
#define TRY(name, ...) \
    report(#name "(" #__VA_ARGS__ ")", syscall(SYS_##name, ##__VA_ARGS__), 0)
/* Prints a number. */
#define SHOW(value) printf("%s = %lld\n", #value, (long long)(value))
/* Prints a string. */
#define TEXT(value) printf("%s = \"%s\"\n", #value, value)
/* Prints whether a condition holds. The test fails if one does not, on Linux too. */
#define HOLDS(condition) printf("%s %s\n", #condition, (condition) ? "holds" : "IS FALSE")

/* An address at which nothing is mapped. */
#define BAD ((void *)16)
/* A descriptor that is not open. */
#define CLOSED 999
#define PAGE 4096L
#define MILLISECONDS(count) (&(struct timespec){0, (count) * 1000000L})

long report(const char *call, long result, int shows_result);
/* The monotonic clock, in milliseconds. */
double now(void);
pthread_t start(void *(*main)(void *), long argument);
void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags);
/* Starts or stops a stream of SIGALRM, whose handler has these flags and counts in `alarms`. */
void start_alarms(int flags);
void stop_alarms(void);
extern atomic_int alarms;
/* The events of `poll` that hold for a descriptor, after a wait for one of `awaited` if any. */
int events_of(int fd, int awaited);

void check_files(void);
void check_memory(void);
void check_polling(void);
void check_process(void);
void check_signals(void);
void check_sockets(int port, int dead_port);
void check_threads(void);
void check_time(void);
