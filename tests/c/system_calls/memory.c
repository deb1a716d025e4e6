/* Mappings and their protections. */
#include "check.h"

#include <setjmp.h>
#include <sys/mman.h>

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define READ_WRITE (PROT_READ | PROT_WRITE)

static sigjmp_buf escape;
static siginfo_t fault;

static void note_fault(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    fault = *info;
    siglongjmp(escape, 1);
}

/* Reads, writes or calls `address`. Gives 0, or 100 times the fault's signal plus its code. */
static int fault_of(int access, volatile char *address) {
    if (sigsetjmp(escape, 1))
        return fault.si_addr == address ? 100 * fault.si_signo + fault.si_code : -1;
    if (access == PROT_EXEC)
        ((void (*)(void))address)();
    else if (access == PROT_WRITE)
        *address = 1;
    else
        (void)*address;
    return 0;
}

static void check_protections(void) {
    char *pages = (char *)TRY(mmap, NULL, 3 * PAGE, READ_WRITE, ANONYMOUS, -1, 0L);
    SHOW(pages[0] | pages[3 * PAGE - 1]);
    pages[PAGE] = (char)0xc3; /* ret */
    SHOW(fault_of(PROT_EXEC, pages + PAGE));
    CALL(mprotect, pages + PAGE, PAGE, PROT_READ | PROT_EXEC);
    SHOW(fault_of(PROT_EXEC, pages + PAGE));
    SHOW(fault_of(PROT_WRITE, pages + PAGE));
    SHOW(fault_of(PROT_WRITE, pages + PAGE - 1));
    CALL(getcwd, pages + PAGE, PAGE);
    CALL(mprotect, pages + PAGE, 1L, PROT_NONE);
    SHOW(fault_of(PROT_READ, pages + PAGE));
    CALL(mprotect, pages, 3 * PAGE, READ_WRITE);
    SHOW(pages[PAGE]);
    CALL(munmap, pages + PAGE, PAGE);
    SHOW(fault_of(PROT_READ, pages + PAGE));
    SHOW(fault_of(PROT_READ, NULL));
    SHOW(fault_of(PROT_WRITE, (char *)"a constant"));
    CALL(mprotect, pages, 3 * PAGE, PROT_READ);
    CALL(mprotect, pages + 1, PAGE, PROT_READ);
    CALL(mprotect, pages, PAGE, 0x100);
    CALL(madvise, pages, 3 * PAGE, MADV_NORMAL);
    CALL(msync, pages, 3 * PAGE, MS_SYNC);
    CALL(mlock, pages + PAGE, PAGE);
    CALL(munmap, pages + 1, PAGE);
    CALL(munmap, pages, 0L);
    CALL(munmap, pages, 3 * PAGE);
}

static void check_placement(void) {
    TRY(mmap, NULL, 0L, READ_WRITE, ANONYMOUS, -1, 0L);
    TRY(mmap, NULL, PAGE, READ_WRITE, MAP_ANONYMOUS, -1, 0L);
    TRY(mmap, NULL, 1L << 60, PROT_NONE, ANONYMOUS, -1, 0L);
    TRY(mmap, NULL, PAGE, PROT_READ, MAP_PRIVATE, CLOSED, 0L);

    /* Far more than the guest's RAM. */
    char *vast = (char *)TRY(mmap, NULL, 64L << 30, PROT_NONE, ANONYMOUS, -1, 0L);
    char *middle = vast + (32L << 30);
    CALL(mprotect, middle, 2 * PAGE, READ_WRITE);
    middle[0] = middle[PAGE] = 7;
    TRY(mmap, middle, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0L);
    TRY(mmap, middle + 1, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0L);
    HOLDS(TRY(mmap, middle, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0L) == (long)middle);
    SHOW(middle[0]);
    SHOW(middle[PAGE]);
    CALL(mlock, middle + 1, 10L);
    CALL(munlock, middle + 1, 10L);
    CALL(madvise, middle + PAGE, PAGE, MADV_DONTNEED);
    SHOW(middle[PAGE]);
    CALL(madvise, middle, PAGE, 999);
    char *kept = (char *)TRY(mmap, NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0L);
    kept[0] = 7;
    CALL(madvise, kept, PAGE, MADV_DONTNEED);
    SHOW(kept[0]);

    middle[0] = 5;
    TRY(mremap, middle, PAGE, 3 * PAGE, 0);
    char *moved = (char *)TRY(mremap, middle, PAGE, 300 * PAGE, MREMAP_MAYMOVE);
    SHOW(moved[0] + moved[299 * PAGE]);
    SHOW(fault_of(PROT_READ, middle));
    TRY(mremap, middle, PAGE, 2 * PAGE, MREMAP_MAYMOVE);
    HOLDS(TRY(mremap, moved, 300 * PAGE, PAGE, 0) == (long)moved);
    HOLDS(TRY(mremap, moved, PAGE, 2 * PAGE, 0) == (long)moved);
    HOLDS(TRY(mremap, moved, 2 * PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, vast) == (long)vast);
    SHOW(vast[0]);
    TRY(mremap, vast, PAGE, 0L, 0);
    CALL(munmap, vast, 64L << 30);

    char *end = (char *)TRY(brk, 0L);
    HOLDS(TRY(brk, end + 9 * PAGE) == (long)end + 9 * PAGE);
    SHOW(fault_of(PROT_WRITE, end + 8 * PAGE));
    HOLDS(TRY(brk, end) == (long)end);
    SHOW(fault_of(PROT_WRITE, end + 8 * PAGE));
    HOLDS(TRY(brk, 1L << 60) == (long)end);
}

static void check_mapped_files(void) {
    char text[8] = "";
    int fd = CALL(open, "mapped", O_RDWR | O_CREAT, 0600);
    CALL(pwrite64, fd, "second", 6L, PAGE);
    char *private = (char *)TRY(mmap, NULL, 2 * PAGE, READ_WRITE, MAP_PRIVATE, fd, PAGE);
    TEXT(private);
    private[0] = 'P';
    SHOW(fault_of(PROT_READ, private + PAGE));
    TRY(mmap, NULL, PAGE, PROT_READ, MAP_PRIVATE, fd, 1L);

    char *shared = (char *)TRY(mmap, NULL, 2 * PAGE, READ_WRITE, MAP_SHARED, fd, 0L);
    shared[PAGE + 1] = 'E';
    CALL(msync, shared, 2 * PAGE, MS_SYNC);
    CALL(msync, shared, PAGE, MS_SYNC | MS_ASYNC);
    CALL(pread64, fd, text, 7L, PAGE);
    TEXT(text);
    shared[PAGE + 2] = 'C';
    CALL(fcntl, fd, F_SETFL, O_APPEND);
    CALL(munmap, shared, 2 * PAGE);
    CALL(pread64, fd, text, 7L, PAGE);
    TEXT(text);
    CALL(close, fd);
    TEXT(private);

    fd = CALL(open, "mapped", O_RDONLY);
    TRY(mmap, NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0L);
    shared = (char *)TRY(mmap, NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0L);
    CALL(mprotect, shared, PAGE, READ_WRITE);
    CALL(close, fd);
    const struct {
        const char *path;
        int flags;
    } others[] = {{"mapped", O_WRONLY}, {".", O_RDONLY}, {"/dev/zero", O_RDONLY}};
    for (int index = 0; index < 3; index++) {
        fd = open(others[index].path, others[index].flags);
        TRY(mmap, NULL, PAGE, PROT_READ, MAP_PRIVATE, fd, 0L);
        close(fd);
    }
    CALL(unlink, "mapped");
}

void check_memory(void) {
    handle(SIGSEGV, note_fault, 0);
    handle(SIGBUS, note_fault, 0);
    check_protections();
    check_placement();
    check_mapped_files();
    signal(SIGSEGV, SIG_DFL);
    signal(SIGBUS, SIG_DFL);

    /* glibc finds the first thread's stack in /proc/self/maps. */
    pthread_attr_t attributes;
    char *stack;
    size_t size;
    SHOW(pthread_getattr_np(pthread_self(), &attributes));
    pthread_attr_getstack(&attributes, (void **)&stack, &size);
    HOLDS((uintptr_t)&size - (uintptr_t)stack < size);
}
