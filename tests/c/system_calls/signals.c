/* Sending, blocking and handling signals. */
#include "check.h"

#include <ucontext.h>

#define BIT(signal) (&(uint64_t){1UL << ((signal) - 1)})

static volatile struct {
    int count, signal, code, value, thread;
    uintptr_t stack;
} seen;
static char alternate[1 << 16];
static int ends[2];

static void note(int signal, siginfo_t *info, void *context) {
    (void)context;
    seen.signal = signal;
    seen.code = info->si_code;
    seen.value = info->si_value.sival_int;
    seen.thread = gettid();
    seen.stack = (uintptr_t)__builtin_frame_address(0);
    /* The interrupted code must not notice this. */
    __asm__ volatile("pcmpeqd %%xmm7, %%xmm7" ::: "xmm7");
    seen.count++;
}

static void skip_two_bytes(int signal, siginfo_t *info, void *context) {
    note(signal, info, context);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += 2;
}

static void *spin_until_signalled(void *count) {
    while (seen.count == (long)count) {
    }
    return (void *)(long)(seen.thread == gettid());
}

static void *write_after_alarms(void *unused) {
    while (alarms < 3)
        usleep(1000);
    return write(ends[1], "x", 1) == 1 ? unused : NULL;
}

static void check_sending(void) {
    handle(SIGUSR1, note, 0);
    CALL(kill, getpid(), 0);
    CALL(kill, getpid(), 99);
    CALL(kill, INT32_MAX, 0);
    CALL(tkill, gettid(), SIGUSR1);
    SHOW(seen.count);
    CALL(tgkill, getpid(), gettid(), SIGUSR1);
    SHOW(seen.code);
    CALL(tgkill, getpid(), INT32_MAX, 0);
    CALL(tkill, gettid(), SIGCHLD);
    CALL(rt_sigaction, SIGKILL, (long[4]){1}, NULL, 8L);
    CALL(rt_sigaction, 65, NULL, NULL, 8L);
    CALL(rt_sigaction, SIGUSR1, NULL, NULL, 4L);
    CALL(rt_sigaction, SIGUSR1, BAD, NULL, 8L);

    /* Two ordinary signals merge, and real-time ones queue up. */
    uint64_t set;
    siginfo_t info = {.si_code = SI_QUEUE, .si_value.sival_int = 1};
    CALL(rt_sigprocmask, SIG_BLOCK, BIT(SIGUSR1), NULL, 8L);
    CALL(rt_sigprocmask, SIG_BLOCK, BIT(40), &set, 8L);
    SHOW(set);
    CALL(rt_sigprocmask, 99, &set, NULL, 8L);
    raise(SIGUSR1);
    raise(SIGUSR1);
    CALL(rt_tgsigqueueinfo, getpid(), gettid(), 40, &info);
    info.si_value.sival_int = 2;
    CALL(rt_tgsigqueueinfo, getpid(), gettid(), 40, &info);
    CALL(rt_sigpending, &set, 8L);
    SHOW(set);
    for (int round = 0; round < 3; round++) {
        CALL(rt_sigtimedwait, BIT(40), &info, MILLISECONDS(1), 8L);
        SHOW(info.si_value.sival_int);
    }
    SHOW(seen.count);
    CALL(rt_sigsuspend, BIT(40), 8L);
    SHOW(seen.count);
    CALL(rt_sigprocmask, SIG_SETMASK, &(uint64_t){0}, &set, 8L);
    SHOW(set);

    /* Any thread may take a signal that is sent to the process. */
    info.si_value.sival_int = 3;
    CALL(rt_sigqueueinfo, getpid(), SIGUSR1, &info);
    spin_until_signalled((void *)3);
    SHOW(seen.value);
    CALL(kill, getpid(), SIGUSR1);
    spin_until_signalled((void *)4);
    SHOW(seen.code);

    void *ran_there;
    pthread_t spinner = start(spin_until_signalled, seen.count);
    usleep(10000);
    pthread_kill(spinner, SIGUSR1);
    pthread_join(spinner, &ran_there);
    HOLDS(ran_there);
}

static void check_handlers(void) {
    stack_t stack = {0};
    CALL(sigaltstack, &(stack_t){alternate, 0, 100}, NULL);
    CALL(sigaltstack, &(stack_t){alternate, 9, sizeof alternate}, NULL);
    CALL(sigaltstack, &(stack_t){alternate, 0, sizeof alternate}, &stack);
    SHOW(stack.ss_flags);
    handle(SIGUSR2, note, SA_ONSTACK | SA_RESETHAND);
    raise(SIGUSR2);
    HOLDS(seen.stack - (uintptr_t)alternate < sizeof alternate);
    HOLDS(signal(SIGUSR2, SIG_DFL) == SIG_DFL);

    handle(SIGILL, skip_two_bytes, 0);
    __asm__ volatile("ud2" ::: "memory");
    SHOW(100 * seen.signal + seen.code);
    handle(SIGFPE, skip_two_bytes, 0);
    __asm__ volatile("xor %%ecx, %%ecx; div %%ecx" ::: "rax", "rcx", "rdx", "memory");
    SHOW(100 * seen.signal + seen.code);
    handle(SIGTRAP, note, 0);
    __asm__ volatile("int3" ::: "memory");
    SHOW(100 * seen.signal + seen.code);
    handle(SIGPIPE, note, 0);
    CALL(pipe, ends);
    close(ends[0]);
    CALL(write, ends[1], "x", 1L);
    SHOW(seen.signal);
    close(ends[1]);
    signal(SIGPIPE, SIG_IGN);

    /* A loop that makes no call keeps its registers, and what lies below its stack pointer. */
    long in_register, in_red_zone, count = seen.count;
    handle(SIGALRM, note, 0);
    ualarm(20000, 0);
    __asm__ volatile("movq %3, %%xmm7; mov %3, -128(%%rsp)\n"
                     "1: cmp %k4, %2; je 1b\n"
                     "movq %%xmm7, %0; mov -128(%%rsp), %1"
                     : "=r"(in_register), "=r"(in_red_zone)
                     : "m"(seen.count), "r"(1234L), "r"(count)
                     : "xmm7", "cc", "memory");
    SHOW(in_register);
    SHOW(in_red_zone);
}

static void check_interruption(void) {
    char byte;
    CALL(pipe, ends);
    start_alarms(0);
    CALL(read, ends[0], &byte, 1L);
    CALL(futex, &(int){0}, 0, 0, NULL);
    CALL(pause);

    start_alarms(SA_RESTART);
    pthread_t writer = start(write_after_alarms, 0);
    CALL(read, ends[0], &byte, 1L);
    CALL(poll, NULL, 0L, -1);
    stop_alarms();
    pthread_join(writer, NULL);
    CALL(close_range, 3, ~0U, 0);
}

void check_signals(void) {
    check_sending();
    check_handlers();
    check_interruption();
}
