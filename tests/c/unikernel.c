// Usage: unikernel CASE [PORT]
// What a program meets in a unikernel and not on Linux, and the ways in which it can end.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define SAY(call) printf("%s: %s\n", #call, (call) < 0 ? strerrorname_np(errno) : "ok")

static char *anonymous(size_t length) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(NULL, length, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static int recurse(volatile const char *outer) {
    volatile char frame[512] = {*outer};
    return *outer ? recurse(frame) + frame[1] : 0;
}

static void unserved(void) {
    char *words[] = {"true", NULL};
    SAY(fork());
    SAY(syscall(SYS_fork));
    SAY(syscall(SYS_vfork));
    SAY(execv("/usr/bin/true", words));
    SAY(syscall(SYS_execveat, AT_FDCWD, "/usr/bin/true", words, NULL, 0));
    SAY(syscall(SYS_io_setup, 0, NULL));
}

static void sockets(int port) {
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    SAY(connect(fd, (struct sockaddr *)&address, sizeof address));
    SAY(bind(fd, (struct sockaddr *)&address, sizeof address));
}

// The working directory holds `secret`, `ro` and `rw`. Only the last two are granted, and
// `rw/outer/ro` is granted as `ro` is.
static void escape(void) {
    struct stat status;
    SAY(stat("secret", &status));
    SAY(open("ro/../secret", O_RDONLY));
    SAY(open("ro/relative", O_RDONLY));
    SAY(open("rw/absolute", O_WRONLY | O_TRUNC));
    SAY(openat(open("rw", O_DIRECTORY), "../secret", O_RDONLY));
    SAY(linkat(AT_FDCWD, "rw/absolute", AT_FDCWD, "rw/hard", AT_SYMLINK_FOLLOW));
    SAY(chmod("rw/absolute", 0));
    SAY(utimes("rw/absolute", NULL));
    SAY(rename("secret", "rw/taken"));
    SAY(rename("rw/file", "secret"));
    SAY(creat("new", 0600));
    SAY(open("rw/fifo", O_RDONLY | O_NONBLOCK));

    SAY(symlink("..", "rw/up"));
    SAY(open("rw/up/secret", O_RDONLY));
    SAY(symlink("../new", "rw/dangling"));
    SAY(creat("rw/dangling", 0600));
    SAY(open("rw/up/ro/file", O_RDONLY));

    SAY(open("ro/file", O_WRONLY));
    SAY(open("ro/file", O_RDONLY | O_TRUNC));
    SAY(fchmod(open("ro/file", O_RDONLY), 0));
    SAY(unlink("ro/file"));
    SAY(mkdir("ro/new", 0700));
    SAY(link("ro/file", "rw/hard"));
    SAY(rename("ro/file", "rw/taken"));
    SAY(access("/usr", W_OK));
    SAY(open("rw/outer/ro/file", O_WRONLY));
    SAY(rename("rw/outer", "rw/moved"));

    // A directory that is open gives its name to a link.
    const char *targets[] = {"..", "outer/ro"}, *names[] = {"secret", "file"};
    for (int index = 0; index < 2; index++) {
        mkdir("rw/gone", 0700);
        int directory = open("rw/gone", O_DIRECTORY);
        SAY(rmdir("rw/gone") | symlink(targets[index], "rw/gone"));
        SAY(openat(directory, names[index], O_WRONLY | O_TRUNC));
        unlink("rw/gone");
    }
    SAY(chmod("rw/file", 06755));
}

static volatile char *_Atomic shared_page;
static _Thread_local volatile sig_atomic_t has_faulted;
static atomic_int round_seen;

static void note_fault(int signal) {
    (void)signal;
    has_faulted = 1;
    mprotect((void *)shared_page, 1, PROT_READ | PROT_WRITE);
}

static void *write_until_it_faults(void *rounds) {
    while (round_seen < (long)rounds) {
        for (has_faulted = 0; !has_faulted;) {
            ++*shared_page;
        }
        round_seen++;
    }
    return NULL;
}

// The other processor has the page in its TLB. If it kept that, its thread would never fault.
static void protect_under_a_thread(void) {
    pthread_t thread;
    shared_page = anonymous(1);
    signal(SIGSEGV, note_fault);
    pthread_create(&thread, NULL, write_until_it_faults, (void *)50);
    for (int round = 0; round < 50; round++) {
        for (char first = *shared_page; *shared_page == first;) {
        }
        mprotect((void *)shared_page, 1, PROT_READ);
        while (round_seen == round) {
        }
    }
    pthread_join(thread, NULL);
}

static volatile sig_atomic_t has_rung;

static void ring(int signal) {
    (void)signal;
    has_rung = 1;
}

static void spin_until_it_rings(int signal) {
    (void)signal;
    while (!has_rung) {
    }
}

// Two signals become due together, and a third must still reach the handler that then spins.
static void signal_into_a_handler(void) {
    sigset_t both;
    sigemptyset(&both);
    sigaddset(&both, SIGUSR1);
    sigaddset(&both, SIGUSR2);
    signal(SIGALRM, ring);
    signal(SIGUSR1, spin_until_it_rings);
    signal(SIGUSR2, spin_until_it_rings);
    sigprocmask(SIG_BLOCK, &both, NULL);
    raise(SIGUSR1);
    raise(SIGUSR2);
    ualarm(200000, 0);
    sigprocmask(SIG_UNBLOCK, &both, NULL);
}

// The signal of a deleted timer is pending, and would end the program if it came.
static void delete_a_timer(void) {
    timer_t timer;
    sigset_t wanted, pending;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGRTMAX);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGRTMAX}, &timer);
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1}, NULL);
    do {
        sigpending(&pending);
    } while (!sigismember(&pending, SIGRTMAX));
    timer_delete(timer);
    sigprocmask(SIG_UNBLOCK, &wanted, NULL);
}

static void *churn(void *fd) {
    for (int round = 0; round < 20; round++) {
        char *block = anonymous(1 << 20), byte = round;
        if (write((long)fd, memset(block, byte, 1 << 20), 1) != 1 || block[999999] != byte) {
            abort();
        }
        munmap(block, 1 << 20);
    }
    return NULL;
}

// Threads come and go while they map memory, call the host, and take signals.
static void crowd(void) {
    long fd = open("/dev/null", O_WRONLY);
    signal(SIGALRM, ring);
    ualarm(1000, 1000);
    for (int wave = 0; wave < 3; wave++) {
        pthread_t threads[8];
        for (int index = 0; index < 8; index++) {
            pthread_create(&threads[index], NULL, churn, (void *)fd);
        }
        for (int index = 0; index < 8; index++) {
            pthread_join(threads[index], NULL);
        }
    }
}

static long nanoseconds(struct timespec time) {
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static long by_system_call(clockid_t clock) {
    struct timespec time = {0};
    syscall(SYS_clock_gettime, clock, &time);
    return nanoseconds(time);
}

// After Ctrl-C, libc reads each clock between two system calls that read it too.
static void compare_clocks(void) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGINT);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    puts("ready");
    fflush(stdout);
    sigwaitinfo(&wanted, NULL);

    for (clockid_t clock = CLOCK_REALTIME; clock <= CLOCK_BOOTTIME; clock++) {
        struct timespec time = {0};
        long before = by_system_call(clock);
        clock_gettime(clock, &time);
        if (before <= nanoseconds(time) && nanoseconds(time) <= by_system_call(clock)) {
            printf("clock %d agrees\n", clock);
        }
    }
    struct timeval day = {0};
    long before = by_system_call(CLOCK_REALTIME) / 1000;
    gettimeofday(&day, NULL);
    long microseconds = day.tv_sec * 1000000 + day.tv_usec;
    if (before <= microseconds && microseconds <= by_system_call(CLOCK_REALTIME) / 1000) {
        puts("the time of day agrees");
    }
}

int main(int count, char **arguments) {
    const char *name = count > 1 ? arguments[1] : "";
    char *volatile nowhere = (char *)0x1234;
#define CASE(text) if (strcmp(name, text) == 0)
    CASE("unserved") unserved();
    CASE("sockets") sockets(atoi(arguments[2]));
    CASE("clocks") compare_clocks();
    CASE("escape") escape();
    CASE("threads") protect_under_a_thread(), signal_into_a_handler(), delete_a_timer(), crowd();
    CASE("mapped") strcpy(mmap(NULL, 4, PROT_WRITE, MAP_SHARED, open("file", O_RDWR), 0), "new");
    CASE("write-nowhere") *nowhere = 1;
    CASE("crash-in-libc") return strlen(nowhere);
    CASE("read-the-kernel") return *(volatile char *)0x200000;
    CASE("overflow") return recurse("x");
    CASE("exhaust") memset(anonymous(1L << 32), 1, 1L << 32);
    CASE("abort") abort();
    CASE("trap") __builtin_trap();
    CASE("spin") puts("spinning"), fflush(stdout), spin_until_it_rings(0);
    return 0;
}
