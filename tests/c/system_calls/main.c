/* Usage: system_calls PORT DEAD_PORT
 * Makes every system call that a unikernel serves, in an empty directory. It listens on PORT of
 * 127.0.0.1, and expects that nothing listens on DEAD_PORT. */
#include "check.h"

#include <sys/time.h>

atomic_int alarms;

long report(const char *call, long result, int shows_result) {
    if (result == -1)
        printf("%s fails with %s\n", call, strerrorname_np(errno));
    else if (shows_result)
        printf("%s = %ld\n", call, result);
    else
        printf("%s is ok\n", call);
    return result;
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

/* The new thread takes no SIGALRM, so that the calls of the main thread get them all. */
pthread_t start(void *(*main)(void *), long argument) {
    pthread_t thread;
    sigset_t alarm, usual;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarm, &usual);
    if (pthread_create(&thread, NULL, main, (void *)argument) != 0)
        abort();
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    return thread;
}

void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    sigaction(signal, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags},
              NULL);
}

static void count_alarm(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    alarms++;
}

void start_alarms(int flags) {
    alarms = 0;
    handle(SIGALRM, count_alarm, flags);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
}

void stop_alarms(void) {
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    signal(SIGALRM, SIG_IGN);
}

int events_of(int fd, int awaited) {
    struct pollfd entry = {fd, awaited, 0};
    poll(&entry, 1, awaited ? -1 : 0);
    entry.events = POLLIN | POLLOUT | POLLRDHUP;
    poll(&entry, 1, 0);
    return entry.revents;
}

int main(int argc, char **argv) {
    /* An interrupted write would lose a line, so all are written at the end. */
    static char lines[1 << 20];
    setvbuf(stdout, lines, _IOFBF, sizeof lines);
    if (argc != 3)
        return 2;

    CALL(close_range, 3, ~0U, 0);
    TRY(umask, 022);
    signal(SIGPIPE, SIG_IGN);
    check_process();
    check_memory();
    check_files();
    check_threads();
    check_signals();
    check_time();
    check_polling();
    check_sockets(atoi(argv[1]), atoi(argv[2]));
    puts("done");
}
