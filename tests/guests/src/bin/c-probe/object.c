/* What a C library expects of its runtime. */

/* Defined in Rust. It prints the number. */
void report(int number);

static _Thread_local int initialised = 40;
static _Thread_local int zeroed;
static _Thread_local _Alignas(256) char aligned;

__attribute__((constructor)) static void without_priority(void) { report(3); }
__attribute__((constructor(102))) static void second(void) { report(2); }
__attribute__((constructor(101))) static void first(void) { report(1); }

__attribute__((destructor(101))) static void last(void) { report(5); }
__attribute__((destructor)) static void before_last(void) { report(4); }

/* Gives 42 when a thread first calls it, and 2 more each time after that. */
int count(void)
{
    char *volatile address = &aligned;

    return (unsigned long)address % 256 ? -1 : ++initialised + ++zeroed;
}
