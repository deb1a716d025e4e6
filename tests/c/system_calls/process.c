/* The process and its machine. */
#include "check.h"

#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>
#include <sys/wait.h>

static void check_identity(void) {
    HOLDS(TRY(getpid) == TRY(gettid));
    HOLDS(TRY(getppid) != getpid());
    HOLDS(TRY(getpgrp) == TRY(getpgid, 0));
    TRY(getsid, 0);
    CALL(getpgid, INT32_MAX);
    unsigned real, effective, saved;
    CALL(getresuid, &real, &effective, &saved);
    HOLDS(TRY(getuid) == real && real == getauxval(AT_UID));
    HOLDS(TRY(geteuid) == effective);
    CALL(getresgid, &real, &effective, &saved);
    HOLDS(TRY(getgid) == real);
    HOLDS(TRY(getegid) == effective);
    CALL(getresuid, &real, BAD, &saved);
    TRY(getgroups, 0, NULL);
    CALL(wait4, -1, NULL, 0, NULL);
    CALL(waitid, P_ALL, 0, &(siginfo_t){0}, WEXITED, NULL);
    report("an unknown call", syscall(9999), 1);
}

static void check_limits(void) {
    struct rlimit usual, limit;
    CALL(getrlimit, RLIMIT_NOFILE, &usual);
    CALL(getrlimit, 99, &limit);
    CALL(setrlimit, RLIMIT_NOFILE, &(struct rlimit){5, 4});
    CALL(setrlimit, RLIMIT_NOFILE, &(struct rlimit){4, usual.rlim_max});
    CALL(dup, 0);
    CALL(dup, 0);
    CALL(dup2, 0, 4);
    CALL(close, 3);
    CALL(pipe, (int[2]){0});
    CALL(fcntl, 3, F_GETFD);
    CALL(prlimit64, 0, RLIMIT_NOFILE, &usual, &limit);
    SHOW(limit.rlim_cur);
    CALL(prlimit64, 0, RLIMIT_NOFILE, BAD, NULL);
}

void check_process(void) {
    check_identity();
    check_limits();

    struct utsname name;
    CALL(uname, &name);
    TEXT(name.sysname);
    TEXT(name.machine);
    CALL(uname, BAD);
    struct sysinfo info;
    CALL(sysinfo, &info);
    HOLDS(info.freeram > 0 && info.freeram <= info.totalram && info.mem_unit > 0);
    SHOW(getauxval(AT_PAGESZ));

    static uint64_t random[2][1000];
    CALL(getrandom, random[0], sizeof random[0], 0);
    CALL(getrandom, random[1], sizeof random[1], GRND_NONBLOCK);
    HOLDS(random[0][0] != random[1][0] && random[0][999] != random[1][999]);
    CALL(getrandom, BAD, 8, 0);
    CALL(getrandom, random, 8, 0x100);
}
