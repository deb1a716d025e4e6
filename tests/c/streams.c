/* What a unikernel can do to the files behind its standard streams, and to one of a grant. */

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static atomic_int edges;

static void *await_edges(void *unused)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, 0, &event);
    while (epoll_wait(epoll, &event, 1, -1) == 1)
        edges++;
    return unused;
}

/* One thread waits for edges, and another takes the input with reads that never fail. */
static int read_at_each_edge(void)
{
    pthread_t waiter;
    pthread_create(&waiter, NULL, await_edges, NULL);
    for (int seen = 0, lines = 0; lines < 3; lines++) {
        char text[64];
        while (edges == seen)
            usleep(1000);
        usleep(100000);
        seen = edges;
        if (read(0, text, sizeof text) <= 0 || write(1, "\n", 1) != 1)
            return 1;
    }
    return 0;
}

int main(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "edges") == 0)
        return read_at_each_edge();
    if (pwrite(1, "X", 1, 0) != -1 || lseek(1, 0, SEEK_SET) != -1)
        return 1;
    puts("later");
    return write(open(arguments[1], O_WRONLY), "X", 1) != 1;
}
