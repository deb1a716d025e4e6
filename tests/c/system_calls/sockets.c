/* TCP on the loopback interface, pairs of Unix sockets, and the list of interfaces. */
#include "check.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

/* More than the sockets hold, so that the sender has to wait. */
static char sent[8 << 20], received[sizeof sent];

static int option(int fd, int level, int name) {
    int value = -1;
    CALL(getsockopt, fd, level, name, &value, &(socklen_t){sizeof value});
    return value;
}

static void *send_all(void *fd) {
    return (void *)send((long)fd, sent, sizeof sent, 0);
}

/* What holds for any two connected stream sockets. It closes both. */
static void check_stream(int one, int other) {
    char text[16] = "";
    int count;
    SHOW(events_of(other, 0));
    CALL(recvfrom, other, text, 1L, MSG_DONTWAIT, NULL, NULL);
    CALL(setsockopt, other, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 10000}, 16);
    CALL(read, other, text, 1L);
    CALL(setsockopt, other, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0}, 16);
    CALL(sendto, one, "hello", 5L, 0, NULL, 0);
    SHOW(events_of(other, POLLIN));
    CALL(ioctl, other, FIONREAD, &count);
    SHOW(count);
    CALL(recvfrom, other, text, 2L, MSG_PEEK, NULL, NULL);
    struct iovec out[] = {{", ", 2}, {"you", 3}}, in[] = {{text, 4}, {text + 4, 6}};
    struct msghdr message = {.msg_iov = in, .msg_iovlen = 2, .msg_flags = -1};
    CALL(sendmsg, one, &(struct msghdr){.msg_iov = out, .msg_iovlen = 2}, 0);
    CALL(recvmsg, other, &message, MSG_WAITALL);
    TEXT(text);
    SHOW(message.msg_flags);
    CALL(lseek, one, 0L, SEEK_SET);

    /* An edge is reported once, and again after the socket has run dry. */
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {0}};
    int set = epoll_create1(0);
    epoll_ctl(set, EPOLL_CTL_ADD, other, &event);
    for (int round = 0; round < 2; round++) {
        epoll_wait(set, &event, 1, 0);
        CALL(epoll_wait, set, &event, 1, 0);
        CALL(write, one, "x", 1L);
        CALL(epoll_wait, set, &event, 1, -1);
        SHOW(event.events);
        CALL(read, other, text, sizeof text);
    }
    close(set);

    void *result;
    memset(received, 0, sizeof received);
    pthread_t sender = start(send_all, one);
    usleep(20000);
    CALL(recvfrom, other, received, sizeof received, MSG_WAITALL, NULL, NULL);
    pthread_join(sender, &result);
    SHOW((long)result);
    HOLDS(memcmp(sent, received, sizeof sent) == 0);

    CALL(shutdown, one, 9);
    CALL(shutdown, one, SHUT_WR);
    SHOW(events_of(other, POLLRDHUP));
    CALL(read, other, text, 1L);
    CALL(sendto, one, "x", 1L, MSG_NOSIGNAL, NULL, 0);
    CALL(close, other);
    SHOW(events_of(one, POLLRDHUP));
    CALL(close, one);
}

static void check_tcp(struct sockaddr_in *address, struct sockaddr_in *dead) {
    struct sockaddr_in peer, own;
    socklen_t length = sizeof peer;
    int listener = CALL(socket, AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    int client = CALL(socket, AF_INET, SOCK_STREAM | SOCK_CLOEXEC, IPPROTO_TCP);
    CALL(setsockopt, listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, 4);
    CALL(setsockopt, client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, 4);
    CALL(setsockopt, client, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, 1);
    CALL(setsockopt, client, SOL_SOCKET, 9999, &(int){1}, 4);
    SHOW(option(listener, SOL_SOCKET, SO_REUSEADDR));
    SHOW(option(listener, SOL_SOCKET, SO_TYPE));
    SHOW(option(listener, SOL_SOCKET, SO_DOMAIN));
    SHOW(events_of(client, 0));
    CALL(read, client, &peer, 1L);
    CALL(write, client, &peer, 1L);
    CALL(getpeername, client, &peer, &length);
    int unused = socket(AF_INET, SOCK_STREAM, 0);
    CALL(shutdown, unused, SHUT_WR);
    close(unused);
    CALL(accept, listener, NULL, NULL);
    CALL(bind, listener, address, 3);
    CALL(bind, listener, BAD, length);
    CALL(bind, listener, address, length);
    CALL(bind, listener, address, length);
    CALL(listen, listener, 4);
    SHOW(option(listener, SOL_SOCKET, SO_ACCEPTCONN));
    CALL(bind, client, address, length);
    CALL(accept, listener, NULL, NULL);
    SHOW(events_of(listener, 0));

    CALL(connect, client, dead, length);
    CALL(connect, client, address, length);
    CALL(connect, client, address, length);
    SHOW(events_of(listener, POLLIN));
    int server = CALL(accept, listener, &peer, &length);
    CALL(getsockname, client, &own, &length);
    HOLDS(memcmp(&own, &peer, sizeof own) == 0);
    CALL(getpeername, client, &peer, &length);
    HOLDS(memcmp(address, &peer, sizeof peer) == 0);
    length = 2;
    CALL(getsockname, server, &own, &length);
    SHOW(length);
    check_stream(client, server);

    client = CALL(socket, AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CALL(connect, client, dead, length);
    SHOW(events_of(client, POLLOUT) & POLLERR);
    SHOW(option(client, SOL_SOCKET, SO_ERROR));
    CALL(close, client);
    client = CALL(socket, AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CALL(connect, client, address, length);
    SHOW(events_of(client, POLLOUT));
    SHOW(option(client, SOL_SOCKET, SO_ERROR));
    CALL(fcntl, listener, F_SETFL, 0);
    CALL(accept4, listener, NULL, NULL, 1);
    server = CALL(accept4, listener, NULL, NULL, SOCK_NONBLOCK);
    CALL(fcntl, server, F_GETFL);
    start_alarms(0);
    CALL(accept, listener, NULL, NULL);
    stop_alarms();
    CALL(close_range, 3, ~0U, 0);
}

void check_sockets(int port, int dead_port) {
    for (size_t index = 0; index < sizeof sent; index += 999)
        sent[index] = index % 251;
    CALL(socket, 9999, SOCK_STREAM, 0);
    CALL(socket, AF_INET, SOCK_STREAM, IPPROTO_UDP);
    CALL(listen, 1, 1);
    CALL(listen, CLOSED, 1);
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr_in dead = {AF_INET, htons(dead_port), address.sin_addr, {0}};
    check_tcp(&address, &dead);

    int ends[2];
    struct stat status;
    CALL(socketpair, AF_INET, SOCK_STREAM, 0, ends);
    CALL(socketpair, AF_UNIX, SOCK_STREAM, 0, ends);
    fstat(ends[0], &status);
    HOLDS(S_ISSOCK(status.st_mode));
    check_stream(ends[0], ends[1]);

    struct ifaddrs *list;
    SHOW(getifaddrs(&list));
    for (; list; list = list->ifa_next) {
        struct sockaddr_in *own = (struct sockaddr_in *)list->ifa_addr;
        if (own && own->sin_family == AF_INET && own->sin_addr.s_addr == address.sin_addr.s_addr)
            printf("%s has flags %x\n", list->ifa_name, list->ifa_flags & (IFF_UP | IFF_LOOPBACK));
    }
}
