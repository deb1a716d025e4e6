/* Two threads move more through new TCP connections than those hold, so both sleep again and again. */

#include <arpa/inet.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static char sent[8 << 20], received[sizeof sent];

static void *send_all(void *fd)
{
    return (void *)send((long)fd, sent, sizeof sent, 0);
}

int main(int count, char **arguments)
{
    struct sockaddr_in own = {AF_INET, htons(atoi(arguments[count - 1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&own, sizeof own) || listen(listener, 1))
        return 1;
    for (int round = 0; round < 40; round++) {
        long client = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(client, (struct sockaddr *)&own, sizeof own))
            return 1;
        int server = accept(listener, NULL, NULL);
        pthread_t sender;
        pthread_create(&sender, NULL, send_all, (void *)client);
        if (recv(server, received, sizeof received, MSG_WAITALL) != sizeof received)
            return 1;
        pthread_join(sender, NULL);
        close(client);
        close(server);
    }
    return 0;
}
