// Registering moves a process's pages. Each test here is a way in which that could lose a byte.
#include "rig.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, ROUNDS = 200 };

static char *mapped(void *at, size_t length, int flags, int fd) {
    char *start = mmap(at, length, PROT_READ | PROT_WRITE, flags, fd, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static char *anonymous(size_t length) {
    return mapped(NULL, length, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

static int is_filled(const char *start, size_t length, char byte) {
    return length == 0 || (start[0] == byte && memcmp(start, start + 1, length - 1) == 0);
}

static void device_reaches(struct rig *rig, struct ibv_mr *mr, char *at, const char *text) {
    CHECK(write_text(rig, (uintptr_t)at, mr->rkey, text) == IBV_WC_SUCCESS);
    CHECK(strcmp(at, text) == 0);
}

static void register_and_use(struct rig *rig, char *start, size_t length) {
    memset(start, 'a', length);
    struct ibv_mr *mr = registered(rig, start, length);
    CHECK(is_filled(start, length, 'a'));
    device_reaches(rig, mr, start + length - 4, "end");
    CHECK(ibv_dereg_mr(mr) == 0);
    CHECK(is_filled(start, length - 4, 'a') && strcmp(start + length - 4, "end") == 0);
}

static void every_kind_of_private_memory(struct rig *rig) {
    static char zeroed[3 * PAGE], initialised[100] = "data";
    static _Thread_local char local[100];
    char stack[3 * PAGE], *small = malloc(24), *large = malloc(1 << 22);
    CHECK(small && large);
    register_and_use(rig, zeroed + 1, sizeof zeroed - 1);
    register_and_use(rig, initialised, sizeof initialised);
    register_and_use(rig, local, sizeof local);
    register_and_use(rig, stack, sizeof stack);
    register_and_use(rig, small, 24);
    register_and_use(rig, large, 1 << 22);
    register_and_use(rig, anonymous(5 * PAGE), 5 * PAGE);
    free(small);
    free(large);

    int file = memfd_create("file", 0);
    CHECK(ftruncate(file, PAGE) == 0);
    register_and_use(rig, mapped(NULL, PAGE, MAP_PRIVATE, file), PAGE);
    CHECK(pread(file, stack, PAGE, 0) == PAGE && is_filled(stack, PAGE, 0));
}

static void constants_can_be_sent_and_not_written(struct rig *rig) {
    static const char constant[] = "constant";
    char copy[sizeof constant] = {0};
    CHECK(!ibv_reg_mr(rig->pd, (void *)constant, sizeof constant, ANY_ACCESS) && errno == EFAULT);
    struct ibv_mr *from = ibv_reg_mr(rig->pd, (void *)constant, sizeof constant, 0);
    CHECK(from != NULL);
    struct ibv_sge sge = {(uintptr_t)constant, sizeof constant, from->lkey};
    struct ibv_send_wr *bad, wr = {
        .sg_list = &sge,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)copy, registered(rig, copy, sizeof copy)->rkey},
    };
    CHECK(ibv_post_send(rig->qp, &wr, &bad) == 0);
    CHECK(next_completion(rig->cq).status == IBV_WC_SUCCESS && strcmp(copy, constant) == 0);
}

static void regions_may_overlap(struct rig *rig) {
    char *pages = anonymous(3 * PAGE);
    struct ibv_mr *first = registered(rig, pages, PAGE + 100);
    struct ibv_mr *second = registered(rig, pages + PAGE, 2 * PAGE);
    device_reaches(rig, first, pages + PAGE, "first");
    CHECK(ibv_dereg_mr(first) == 0 && strcmp(pages + PAGE, "first") == 0);
    device_reaches(rig, second, pages + PAGE, "second");
}

static atomic_bool stops;
static volatile long *_Atomic counter;

// Counts in a register and in memory, with every signal blocked that a program can block.
static void *count(void *place) {
    volatile long own = 0, *word = place ? place : &own;
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    counter = word;
    for (long expected = 0; !stops; expected++) {
        CHECK((*word)++ == expected);
    }
    counter = NULL;
    return NULL;
}

static void another_thread_loses_no_write(struct rig *rig) {
    void *places[] = {anonymous(PAGE), NULL};
    for (size_t index = 0; index < COUNT(places); index++) {
        pthread_t thread;
        stops = 0;
        CHECK(pthread_create(&thread, NULL, count, places[index]) == 0);
        while (!counter) {
        }
        for (int round = 0; round < ROUNDS; round++) {
            CHECK(ibv_dereg_mr(registered(rig, (void *)counter, sizeof(long))) == 0);
        }
        stops = 1;
        CHECK(pthread_join(thread, NULL) == 0);
    }
}

static int ends[2];

static void *wait_in_the_kernel(void *page) {
    while (!stops) {
        CHECK(usleep(500) == 0 && poll(NULL, 0, 1) == 0);
    }
    CHECK(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, -1) == 1);
    CHECK(read(ends[0], page, 1) == 1 && read(ends[0], page, 5) == 5);
    return NULL;
}

static void system_calls_of_other_threads_go_on(struct rig *rig) {
    char *page = anonymous(PAGE);
    pthread_t thread;
    stops = 0;
    CHECK(pipe(ends) == 0 && pthread_create(&thread, NULL, wait_in_the_kernel, page) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        stops = round >= ROUNDS / 3;
        CHECK(round != ROUNDS / 3 * 2 || write(ends[1], "x", 1) == 1);
        CHECK(ibv_dereg_mr(registered(rig, page, PAGE)) == 0);
    }
    registered(rig, page, PAGE);
    CHECK(write(ends[1], "pipe", 5) == 5 && pthread_join(thread, NULL) == 0);
    CHECK(strcmp(page, "pipe") == 0);
}

static void the_running_stack_is_not_rolled_back(struct rig *rig) {
    volatile int on_the_stack = 0;
    char *below = (char *)&on_the_stack - 2 * PAGE;
    register_and_use(rig, (char[3 * PAGE]){0}, 8);
    for (int round = 0; round < ROUNDS; round++) {
        struct ibv_mr *mr = registered(rig, below, 2 * PAGE + sizeof(int));
        CHECK(on_the_stack++ == 2 * round && ibv_dereg_mr(mr) == 0 && on_the_stack++ == 2 * round + 1);
    }
}

static void succeeds(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void fork_and_compare(struct rig *rig, struct ibv_mr *mr) {
    char *text = mr->addr, byte;
    int go[2];
    device_reaches(rig, mr, text, "before");
    CHECK(pipe(go) == 0);
    pid_t child = fork();
    if (child == 0) {
        int is_same = read(go[0], &byte, 1) == 1 && strcmp(text, "before") == 0;
        strcpy(text, "child");
        _exit(!is_same);
    }
    device_reaches(rig, mr, text, "parent");
    CHECK(write(go[1], "x", 1) == 1);
    succeeds(child);
    CHECK(strcmp(text, "parent") == 0 && close(go[0]) == 0 && close(go[1]) == 0);
}

static void *allocate(void *unused) {
    while (!stops) {
        void *volatile block = malloc(20000);
        free(block);
    }
    return unused;
}

static void a_child_has_its_own_copy(struct rig *rig) {
    static char fixed[16];
    char stack[16] = {0};
    struct ibv_mr *regions[] = {
        registered(rig, calloc(1, 16), 16),
        registered(rig, fixed, 16),
        registered(rig, stack, 16),
    };
    // This thread often holds a lock that fork needs.
    pthread_t thread;
    stops = 0;
    CHECK(pthread_create(&thread, NULL, allocate, NULL) == 0);
    for (size_t round = 0; round < 10 * COUNT(regions); round++) {
        fork_and_compare(rig, regions[round % COUNT(regions)]);
    }
    CHECK(system("true") == 0);
    stops = 1;
    CHECK(pthread_join(thread, NULL) == 0);
}

static void a_child_can_open_the_device(struct rig *rig) {
    char *page = anonymous(PAGE);
    struct ibv_mr *mr = registered(rig, page, PAGE);
    pid_t child = fork();
    if (child == 0) {
        struct rig own = open_rig();
        register_and_use(&own, page, PAGE);
        _exit(0);
    }
    succeeds(child);
    CHECK(is_filled(page, PAGE, 0));
    device_reaches(rig, mr, page, "still");
}

static void a_block_grows_over_no_other_region(struct rig *rig) {
    // Blocks of this size are mappings, which realloc grows in place if it can.
    enum { SIZE = 1 << 20 };
    CHECK(mallopt(M_MMAP_THRESHOLD, SIZE / 2) == 1);
    char *block = malloc(SIZE), *other = malloc(SIZE);
    CHECK(block && other);
    memset(block, 'b', SIZE);
    memset(other, 'o', SIZE);
    struct ibv_mr *old = registered(rig, block, SIZE), *kept = registered(rig, other, SIZE);
    char *grown = realloc(block, 4 * SIZE);
    CHECK(grown && is_filled(grown, SIZE, 'b'));
    memset(grown, 'g', 4 * SIZE);
    CHECK(ibv_dereg_mr(old) == 0 && is_filled(grown, 4 * SIZE, 'g') && is_filled(other, SIZE, 'o'));
    device_reaches(rig, kept, other, "other");
    free(grown);
}

static void a_new_mapping_is_not_the_old_region(struct rig *rig) {
    char *page = anonymous(PAGE);
    struct ibv_mr *old = registered(rig, page, PAGE);
    mapped(page, PAGE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1);
    strcpy(page, "new");
    CHECK(write_text(rig, (uintptr_t)page, old->rkey, "old") == IBV_WC_SUCCESS);
    CHECK(strcmp(page, "new") == 0);
    struct ibv_mr *fresh = registered(rig, page, PAGE);
    CHECK(ibv_dereg_mr(old) == 0 && strcmp(page, "new") == 0);
    device_reaches(rig, fresh, page, "fresh");
    CHECK(munmap(page, PAGE) == 0 && ibv_dereg_mr(fresh) == 0);
    CHECK(msync(page, PAGE, MS_ASYNC) == -1 && errno == ENOMEM);
}

static void memory_is_private_again_afterwards(struct rig *rig) {
    char *page = anonymous(PAGE);
    register_and_use(rig, page, PAGE);
    CHECK(madvise(page, PAGE, MADV_DONTNEED) == 0 && is_filled(page, PAGE, 0));
    CHECK(madvise(page, PAGE, MADV_FREE) == 0);
}

static void shared_memory_is_refused(struct rig *rig) {
    char *page = mapped(NULL, PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    CHECK(!ibv_reg_mr(rig->pd, page, PAGE, ANY_ACCESS) && errno == EOPNOTSUPP);
}

int main(int count, char **arguments) {
    const struct test tests[] = {
        TEST(every_kind_of_private_memory),
        TEST(constants_can_be_sent_and_not_written),
        TEST(regions_may_overlap),
        TEST(another_thread_loses_no_write),
        TEST(system_calls_of_other_threads_go_on),
        TEST(the_running_stack_is_not_rolled_back),
        TEST(a_child_has_its_own_copy),
        TEST(a_child_can_open_the_device),
        TEST(a_block_grows_over_no_other_region),
        TEST(a_new_mapping_is_not_the_old_region),
        TEST(memory_is_private_again_afterwards),
        TEST(shared_memory_is_refused),
    };
    return run_tests(tests, COUNT(tests), arguments + (count > 0));
}
