// A unikernel registers the program's own frames, and must reuse none while the device has it.
// Run it with 128 MiB of RAM.
#include "rig.h"

#include <sys/mman.h>
#include <unistd.h>

enum { SIZE = 16 << 20, ROUNDS = 10 };

static char *mapped(void *at, int flags) {
    char *start = mmap(at, SIZE, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static void any_memory_is_registered_in_place(struct rig *rig) {
    static char fixed[8];
    char stack[8], *heap = malloc(8), *places[] = {fixed, stack, heap, mapped(NULL, MAP_SHARED)};
    for (size_t index = 0; index < COUNT(places); index++) {
        struct ibv_mr *mr = registered(rig, places[index], 8);
        CHECK(write_text(rig, (uintptr_t)places[index], mr->rkey, "here") == IBV_WC_SUCCESS);
        CHECK(strcmp(places[index], "here") == 0 && ibv_dereg_mr(mr) == 0);
    }
    free(heap);
    CHECK(!ibv_reg_mr(rig->pd, (void *)4096, 8, 0) && errno == EFAULT);
}

static void a_region_keeps_its_frames_and_no_others(struct rig *rig) {
    char *start = mapped(NULL, MAP_PRIVATE);
    struct ibv_mr *old = registered(rig, start, SIZE);
    for (int round = 0; round < ROUNDS; round++) {
        memset(mapped(start, MAP_PRIVATE | MAP_FIXED), 'n', SIZE);
    }
    CHECK(write_text(rig, (uintptr_t)start + SIZE / 2, old->rkey, "old") == IBV_WC_SUCCESS);
    CHECK(!memchr(start, 'o', SIZE) && ibv_dereg_mr(old) == 0 && munmap(start, SIZE) == 0);
}

static void frames_are_free_after_the_last_region(struct rig *rig) {
    for (int round = 0; round < ROUNDS; round++) {
        char *start = mapped(NULL, MAP_PRIVATE);
        struct ibv_mr *first = registered(rig, start, SIZE), *second = registered(rig, start, SIZE);
        CHECK(munmap(start, SIZE) == 0 && ibv_dereg_mr(first) == 0 && ibv_dereg_mr(second) == 0);
    }
}

// The test looks at the system calls between the two lines.
static void the_data_path(struct rig *rig) {
    static char target[8];
    uint32_t rkey = registered(rig, target, sizeof target)->rkey;
    CHECK(write_text(rig, (uintptr_t)target, rkey, "first") == IBV_WC_SUCCESS);
    CHECK(access("before-traffic", F_OK) == -1);
    for (int round = 0; round < 1000; round++) {
        CHECK(write_text(rig, (uintptr_t)target, rkey, "again") == IBV_WC_SUCCESS);
    }
    CHECK(access("after-traffic", F_OK) == -1);
}

int main(int count, char **arguments) {
    const struct test tests[] = {
        TEST(the_data_path),
        TEST(any_memory_is_registered_in_place),
        TEST(a_region_keeps_its_frames_and_no_others),
        TEST(frames_are_free_after_the_last_region),
    };
    return run_tests(tests, COUNT(tests), arguments + (count > 0));
}
