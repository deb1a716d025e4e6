/* Pipes and eventfds, and the ways to wait for them. */
#include "check.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#define EVENT(events, number) (&(struct epoll_event){events, {.u64 = number}})

static char bytes[300000];

static void *write_all_bytes(void *fd) {
    usleep(10000);
    long count = write((long)fd, bytes, sizeof bytes);
    close((long)fd);
    return (void *)count;
}

static void *count_one(void *fd) {
    usleep(10000);
    eventfd_write((long)fd, 1);
    return NULL;
}

static void check_pipes(void) {
    int ends[2], count;
    struct stat status;
    CALL(pipe2, ends, O_APPEND);
    CALL(pipe2, BAD, 0);
    CALL(pipe2, ends, O_NONBLOCK);
    CALL(fcntl, ends[1], F_GETFL);
    CALL(fcntl, ends[1], F_GETPIPE_SZ);
    CALL(fstat, ends[0], &status);
    SHOW(status.st_mode);
    CALL(read, ends[0], bytes, 1L);
    CALL(read, ends[0], bytes, 0L);
    CALL(read, ends[1], bytes, 1L);
    CALL(lseek, ends[0], 0L, SEEK_SET);
    CALL(pread64, ends[0], bytes, 1L, 0L);
    CALL(fsync, ends[0]);
    SHOW(events_of(ends[0], 0));
    SHOW(events_of(ends[1], 0));
    CALL(write, ends[1], bytes, sizeof bytes);
    CALL(write, ends[1], bytes, 1L);
    SHOW(events_of(ends[1], 0));
    CALL(read, ends[0], BAD, 1L);
    CALL(ioctl, ends[0], FIONREAD, &count);
    SHOW(count);
    CALL(close, ends[1]);
    SHOW(events_of(ends[0], 0));
    CALL(read, ends[0], bytes, sizeof bytes);
    CALL(read, ends[0], bytes, sizeof bytes);
    SHOW(events_of(ends[0], 0));
    CALL(close, ends[0]);

    CALL(pipe, ends);
    for (size_t index = 0; index < sizeof bytes; index++)
        bytes[index] = index % 251;
    pthread_t writer = start(write_all_bytes, ends[1]);
    static char copy[sizeof bytes + 1];
    for (long done = 0, more = 1; more > 0; done += more)
        more = read(ends[0], copy + done, sizeof copy - done);
    void *written;
    pthread_join(writer, &written);
    SHOW((long)written);
    HOLDS(memcmp(bytes, copy, sizeof bytes) == 0);
    CALL(close, ends[0]);
}

static void check_eventfds(void) {
    uint64_t count;
    CALL(eventfd2, 0, O_APPEND);
    int fd = CALL(eventfd, 3);
    CALL(write, fd, &(uint64_t){4}, 8L);
    CALL(write, fd, &(uint64_t){-1}, 8L);
    CALL(write, fd, &count, 7L);
    CALL(read, fd, &count, 7L);
    SHOW(events_of(fd, 0));
    CALL(read, fd, &count, 8L);
    SHOW(count);
    CALL(preadv2, fd, &(struct iovec){&count, 8}, 1L, -1L, 0L, RWF_NOWAIT);
    pthread_t writer = start(count_one, fd);
    CALL(read, fd, &count, 8L);
    pthread_join(writer, NULL);
    CALL(close, fd);

    fd = CALL(eventfd2, 2, EFD_SEMAPHORE | EFD_NONBLOCK);
    CALL(read, fd, &count, 8L);
    SHOW(count);
    CALL(write, fd, &(uint64_t){-3}, 8L);
    CALL(write, fd, &(uint64_t){1}, 8L);
    SHOW(events_of(fd, 0));
    CALL(close, fd);
}

static void check_poll_and_select(void) {
    int idle = eventfd(0, 0), ready = eventfd(1, 0);
    struct pollfd entries[] = {{idle, POLLIN, 9}, {-1, POLLIN, 9}, {ready, POLLIN, 9}, {CLOSED, 0, 9}};
    CALL(poll, entries, 4L, -1);
    for (int index = 0; index < 4; index++)
        SHOW(entries[index].revents);
    CALL(poll, BAD, 1L, 0);
    double before = now();
    CALL(poll, entries, 2L, 10);
    HOLDS(now() - before >= 10);
    struct timespec timeout = *MILLISECONDS(5);
    CALL(ppoll, entries, 2L, &timeout, NULL, 8L);
    SHOW(timeout.tv_nsec);
    CALL(ppoll, entries, 2L, MILLISECONDS(-1), NULL, 8L);

    uint64_t readers = 1 << idle | 1 << ready, writers = 1 << idle, urgent = 1 << ready;
    CALL(select, 9, &readers, &writers, &urgent, NULL);
    SHOW(readers);
    SHOW(writers);
    SHOW(urgent);
    readers = 1 << idle;
    CALL(select, 9, &readers, NULL, NULL, &(struct timeval){0, 1000});
    SHOW(readers);
    CALL(select, 9, &(uint64_t){1 << 8}, NULL, NULL, NULL);
    CALL(select, -1, NULL, NULL, NULL, NULL);

    /* These let a blocked signal in for as long as they wait. */
    uint64_t alarm = 1 << (SIGALRM - 1), none = 0, mask;
    int set = CALL(epoll_create, 1);
    CALL(rt_sigprocmask, SIG_SETMASK, &alarm, NULL, 8L);
    start_alarms(0);
    CALL(ppoll, entries, 1L, NULL, &none, 8L);
    CALL(pselect6, 0, NULL, NULL, NULL, NULL, (long[]){(long)&none, 8});
    CALL(epoll_pwait, set, EVENT(0, 0), 1, -1, &none, 8L);
    SHOW(alarms);
    stop_alarms();
    CALL(rt_sigprocmask, SIG_SETMASK, &none, &mask, 8L);
    SHOW(mask);
    CALL(close_range, 3, ~0U, 0);
}

/* Prints the events of a set, which must not depend on their order. */
static void show_events(int set, int timeout) {
    struct epoll_event events[4];
    long sum = 0;
    for (int count = CALL(epoll_wait, set, events, 4, timeout); count-- > 0;)
        sum += events[count].data.u64 * events[count].events;
    SHOW(sum);
}

static void check_epoll(void) {
    CALL(epoll_create, 0);
    CALL(epoll_create1, 1);
    int set = CALL(epoll_create1, EPOLL_CLOEXEC), outer = epoll_create1(0), ends[2];
    int counter = eventfd(0, 0), directory = open(".", O_RDONLY);
    CALL(pipe, ends);
    CALL(epoll_ctl, set, EPOLL_CTL_ADD, counter, EVENT(EPOLLIN | EPOLLET, 1));
    CALL(epoll_ctl, set, EPOLL_CTL_ADD, counter, EVENT(EPOLLIN, 1));
    CALL(epoll_ctl, set, EPOLL_CTL_MOD, ends[0], EVENT(EPOLLIN, 100));
    CALL(epoll_ctl, set, EPOLL_CTL_ADD, ends[0], EVENT(EPOLLIN, 100));
    CALL(epoll_ctl, set, EPOLL_CTL_ADD, directory, EVENT(EPOLLIN, 0));
    CALL(epoll_ctl, set, EPOLL_CTL_ADD, CLOSED, EVENT(EPOLLIN, 0));
    CALL(epoll_ctl, set, EPOLL_CTL_ADD, set, EVENT(EPOLLIN, 0));
    CALL(epoll_ctl, counter, EPOLL_CTL_ADD, set, EVENT(EPOLLIN, 0));
    CALL(epoll_ctl, outer, EPOLL_CTL_ADD, set, EVENT(EPOLLIN, 7));
    CALL(epoll_ctl, set, EPOLL_CTL_ADD, outer, EVENT(EPOLLIN, 0));
    CALL(epoll_wait, set, EVENT(0, 0), 0, 0);
    show_events(set, 1);

    pthread_t writer = start(count_one, counter);
    show_events(outer, -1);
    pthread_join(writer, NULL);
    CALL(write, ends[1], "x", 1L);
    show_events(set, 0);
    show_events(set, 0);
    eventfd_write(counter, 1);
    show_events(set, 0);
    CALL(epoll_ctl, set, EPOLL_CTL_MOD, ends[0], EVENT(EPOLLIN | EPOLLONESHOT, 100));
    show_events(set, 0);
    show_events(set, 0);
    CALL(epoll_ctl, set, EPOLL_CTL_MOD, ends[0], EVENT(EPOLLIN | EPOLLET, 100));
    show_events(set, 0);
    CALL(close, ends[1]);
    show_events(set, 0);

    /* Two members that stay ready take turns. */
    struct epoll_event first, second;
    CALL(epoll_ctl, set, EPOLL_CTL_MOD, ends[0], EVENT(EPOLLIN, 100));
    CALL(epoll_ctl, set, EPOLL_CTL_MOD, counter, EVENT(EPOLLIN, 1));
    CALL(epoll_wait, set, &first, 1, 0);
    CALL(epoll_wait, set, &second, 1, 0);
    SHOW(first.data.u64 + second.data.u64);
    CALL(close, ends[0]);
    CALL(epoll_ctl, set, EPOLL_CTL_DEL, counter, NULL);
    CALL(epoll_ctl, set, EPOLL_CTL_DEL, counter, NULL);
    show_events(set, 0);
    CALL(close_range, 3, ~0U, 0);
}

void check_polling(void) {
    check_pipes();
    check_eventfds();
    check_poll_and_select();
    check_epoll();
}
