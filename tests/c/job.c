/* A rank of a job: it swaps TCP ports with the others, and calls the next rank. */

#include <arpa/inet.h>
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int univerbs_all_gather(const void *part, size_t length, void *all) __attribute__((weak));

int main(void)
{
    const char *rank_text = getenv("UNIVERBS_RANK"), *size_text = getenv("UNIVERBS_SIZE");
    if (!rank_text || !size_text) {
        puts(ibv_get_device_list(NULL)[0] ? "alone" : "no device");
        return 0;
    }
    int rank = atoi(rank_text), size = atoi(size_text), caller = -1, failed = 0;
    assert(size <= 8);

    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}, all[8];
    socklen_t length = sizeof own;
    int listener = socket(AF_INET, SOCK_STREAM, 0), to_next = socket(AF_INET, SOCK_STREAM, 0);
    failed |= bind(listener, (struct sockaddr *)&own, sizeof own) || listen(listener, 1);
    failed |= getsockname(listener, (struct sockaddr *)&own, &length);
    failed |= univerbs_all_gather(&own, sizeof own, all);

    failed |= connect(to_next, (struct sockaddr *)&all[(rank + 1) % size], sizeof own);
    failed |= write(to_next, &rank, sizeof rank) != sizeof rank;
    failed |= read(accept(listener, NULL, NULL), &caller, sizeof caller) != sizeof caller;
    failed |= univerbs_all_gather(NULL, 0, NULL);
    assert(!failed && (caller + 1) % size == rank);
    printf("%d of %d has called the next\n", rank, size);
    return 0;
}
