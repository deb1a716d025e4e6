/* Clocks, sleeps and timers. A wait may take any time longer than was asked, but none shorter. */
#include "check.h"

#include <sys/resource.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/times.h>

static void check_clocks(void) {
    struct timespec real, used;
    struct timeval day;
    struct stat made;
    long seconds = TRY(time, NULL);
    CALL(clock_gettime, CLOCK_REALTIME, &real);
    CALL(gettimeofday, &day, NULL);
    HOLDS(seconds <= real.tv_sec && real.tv_sec <= day.tv_sec && day.tv_sec < seconds + 300);
    stat(".", &made);
    HOLDS(labs(made.st_mtime - seconds) < 300);
    CALL(clock_gettime, 99, &real);
    CALL(clock_gettime, CLOCK_MONOTONIC, BAD);
    CALL(clock_getres, CLOCK_MONOTONIC, &real);
    CALL(clock_getres, 99, &real);

    do {
        for (volatile int round = 0; round < 1000000; round++) {
        }
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    } while (used.tv_sec == 0 && used.tv_nsec < 100000000);
    struct rusage usage;
    struct tms ticks;
    CALL(getrusage, RUSAGE_SELF, &usage);
    HOLDS(timerisset(&usage.ru_utime));
    CALL(getrusage, 99, &usage);
    TRY(times, &ticks);
    HOLDS(ticks.tms_utime > 0);
}

static void check_sleeps(void) {
    struct timespec time, left;
    double before = now();
    CALL(nanosleep, MILLISECONDS(10), NULL);
    HOLDS(now() - before >= 10);
    CALL(nanosleep, MILLISECONDS(1000), NULL);
    clock_gettime(CLOCK_MONOTONIC, &time);
    time.tv_nsec = time.tv_nsec / 50000000 * 50000000 + 49999999;
    CALL(clock_nanosleep, CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
    HOLDS(now() >= time.tv_sec * 1e3 + time.tv_nsec / 1e6);
    CALL(clock_nanosleep, 99, 0, &time, NULL);
    start_alarms(SA_RESTART);
    CALL(clock_nanosleep, CLOCK_REALTIME, 0, &(struct timespec){900, 0}, &left);
    HOLDS(left.tv_sec > 600 && left.tv_sec <= 900);
    struct itimerval setting;
    CALL(getitimer, ITIMER_REAL, &setting);
    SHOW(setting.it_interval.tv_usec);
    stop_alarms();
    CALL(alarm, 900);
    HOLDS(TRY(alarm, 0) > 600);
    CALL(setitimer, ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 1000000}}, NULL);
    CALL(getitimer, 99, &setting);
}

static void check_timers(void) {
    int timer;
    siginfo_t info;
    struct itimerspec often = {*MILLISECONDS(2), *MILLISECONDS(2)}, setting;
    uint64_t wanted = 1UL << 40, count;
    struct sigevent event = {.sigev_signo = 41, .sigev_value.sival_int = 77};
    event.sigev_notify = SIGEV_THREAD_ID;
    event._sigev_un._tid = gettid();
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &wanted, NULL, 8L);
    CALL(timer_create, 99, &event, &timer);
    CALL(timer_create, CLOCK_MONOTONIC, &event, &timer);
    CALL(timer_settime, timer, 0, &often, NULL);
    usleep(20000);
    CALL(rt_sigtimedwait, &wanted, &info, NULL, 8L);
    SHOW(info.si_code);
    SHOW(info.si_value.sival_int);
    TRY(timer_getoverrun, timer);
    CALL(timer_gettime, timer, &setting);
    SHOW(setting.it_interval.tv_nsec);
    CALL(timer_delete, timer);
    CALL(timer_delete, timer);
    /* Its last signal may be pending, which some versions of Linux then deliver. */
    signal(41, SIG_IGN);

    CALL(timerfd_create, 99, 0);
    CALL(timerfd_create, CLOCK_MONOTONIC, 1);
    int fd = CALL(timerfd_create, CLOCK_MONOTONIC, TFD_NONBLOCK);
    CALL(read, fd, &count, 8L);
    CALL(write, fd, &count, 8L);
    CALL(timerfd_settime, fd, 0, &often, NULL);
    SHOW(events_of(fd, POLLIN));
    CALL(read, fd, &count, 7L);
    CALL(fcntl, fd, F_SETFL, 0);
    usleep(20000);
    for (uint64_t total = 0; total < 11 && read(fd, &count, 8) == 8;)
        total += count;
    CALL(timerfd_settime, fd, 0, &(struct itimerspec){0}, &setting);
    SHOW(setting.it_interval.tv_nsec);
    SHOW(events_of(fd, 0));
    CALL(timerfd_gettime, fd, &setting);
    SHOW(setting.it_value.tv_nsec);
    CALL(timerfd_gettime, 0, &setting);
    CALL(close, fd);
}

void check_time(void) {
    check_clocks();
    check_sleeps();
    check_timers();
}
