/* Threads and futexes. */
#include "check.h"

#include <asm/prctl.h>
#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/prctl.h>

static atomic_int word, other_word, turn;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static long total;
static _Thread_local long own = 5;

static void *add_up(void *amount) {
    own += (long)amount;
    for (int round = 0; round < 5000; round++) {
        pthread_mutex_lock(&mutex);
        total += own;
        pthread_mutex_unlock(&mutex);
    }
    return (void *)own;
}

/* It makes no call, so on one processor the other side runs only if this one is preempted. */
static void *take_turns(void *parity) {
    for (int mine = (long)parity; mine < 20; mine += 2) {
        while (turn != mine) {
        }
        turn++;
    }
    return NULL;
}

static void *wait_for_bit(void *bit) {
    return (void *)syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, 0, NULL, NULL, (int)(long)bit);
}

static void *wait_for_ever(void *unused) {
    for (;;)
        pause();
    return unused;
}

static void check_futexes(void) {
    CALL(futex, &word, FUTEX_WAIT, 1, NULL);
    CALL(futex, (char *)&word + 1, FUTEX_WAIT, 0, NULL);
    CALL(futex, BAD, FUTEX_WAIT, 0, NULL);
    CALL(futex, &word, FUTEX_WAIT, 0, &(struct timespec){0, -1});
    CALL(futex, &word, FUTEX_WAKE_BITSET, 1, NULL, NULL, 0);
    CALL(futex, &word, 99, 0, NULL);
    CALL(futex, &word, FUTEX_WAKE, 1);
    double before = now();
    CALL(futex, &word, FUTEX_WAIT_PRIVATE, 0, MILLISECONDS(10));
    HOLDS(now() - before >= 10);
    CALL(futex, &word, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, 0, MILLISECONDS(1), NULL, -1);

    pthread_t first = start(wait_for_bit, 1), second = start(wait_for_bit, 2);
    CALL(futex, &word, FUTEX_CMP_REQUEUE, 0, 2L, &other_word, 1);
    for (long moved = 0; moved < 2; usleep(1000))
        moved += syscall(SYS_futex, &word, FUTEX_CMP_REQUEUE, 0, 2L, &other_word, 0);
    CALL(futex, &word, FUTEX_WAKE, 9);
    CALL(futex, &other_word, FUTEX_WAKE_BITSET, 9, NULL, NULL, 2);
    SHOW(pthread_join(second, NULL));
    CALL(futex, &other_word, FUTEX_REQUEUE, 1, 0L, &word);
    SHOW(pthread_join(first, NULL));
}

static void check_scheduling(void) {
    cpu_set_t set = {0};
    unsigned cpu, node;
    TRY(sched_getaffinity, 0, sizeof set, &set);
    CALL(getcpu, &cpu, &node, NULL);
    HOLDS(CPU_ISSET(cpu, &set));
    CALL(sched_setaffinity, 0, sizeof set, &set);
    CALL(sched_setaffinity, 0, sizeof set, &(cpu_set_t){0});
    CALL(sched_getaffinity, 0, 1L, &set);
    CALL(sched_getaffinity, INT32_MAX, sizeof set, &set);
    TRY(sched_getscheduler, 0);
    CALL(sched_getparam, 0, &(struct sched_param){0});
    CALL(sched_yield);
    HOLDS(TRY(membarrier, MEMBARRIER_CMD_QUERY, 0, 0) & MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    CALL(membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
    CALL(membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0);
    CALL(membarrier, -1, 0, 0);
}

void check_threads(void) {
    pthread_t threads[4];
    void *result;
    for (long index = 0; index < 4; index++)
        threads[index] = start(add_up, index);
    for (long index = 0; index < 4; index++) {
        pthread_join(threads[index], &result);
        SHOW((long)result);
    }
    SHOW(total + own);
    threads[0] = start(take_turns, 1);
    take_turns(0);
    SHOW(pthread_join(threads[0], NULL));
    threads[0] = start(wait_for_ever, 0);
    pthread_cancel(threads[0]);
    pthread_join(threads[0], &result);
    HOLDS(result == PTHREAD_CANCELED);
    /* This one must not keep the program from ending. */
    start(wait_for_ever, 0);
    CALL(clone, (long)CLONE_THREAD, NULL, NULL, NULL, NULL);

    char name[16];
    CALL(prctl, PR_SET_NAME, "a name that is too long");
    CALL(prctl, PR_GET_NAME, name);
    TEXT(name);
    CALL(prctl, 9999, 0L, 0L, 0L, 0L);
    CALL(arch_prctl, ARCH_GET_FS, &result);
    HOLDS(result == __builtin_thread_pointer());
    CALL(arch_prctl, ARCH_SET_FS, 1L << 60);
    check_futexes();
    check_scheduling();
}
