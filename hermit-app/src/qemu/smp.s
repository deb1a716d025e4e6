# From a processor's start in real mode to Rust. Several may run this at once.

.pushsection .text.hermit_app_smp, "ax"

# This part is copied to a page below 1 MiB, at which the code segment starts.
.code16
.global hermit_app_trampoline, hermit_app_trampoline_end
hermit_app_trampoline:
    cli
    cld
    lgdtl %cs:.Lsmp_gdt_pointer - hermit_app_trampoline
    mov $0x11, %eax                     # protection; caches on
    mov %eax, %cr0
    ljmpl $16, $.Lsmp_protected_mode
.Lsmp_gdt_pointer:
    .word 31
    .long .Lsmp_gdt
hermit_app_trampoline_end:

# The rest runs in the image, whose virtual addresses are its physical ones.
.code32
.Lsmp_protected_mode:
    mov $24, %eax
    mov %eax, %ds
    mov {root_table}, %eax
    mov %eax, %cr3
    mov $0x620, %eax                    # the same settings as in boot.s
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    rdmsr
    or $0x900, %eax
    wrmsr
    mov $0x80010033, %eax
    mov %eax, %cr0
    ljmp $8, $.Lsmp_long_mode

.code64
.Lsmp_long_mode:
    xor %eax, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    fninit

    mov $1, %eax                        # the identifier of this processor's APIC
    cpuid
    shr $24, %ebx
    lea {stacks}(%rip), %rax
    mov (%rax, %rbx, 8), %rsp
    mov %rsp, %rdi
    xor %ebp, %ebp
    call {start}

    .balign 8
.Lsmp_gdt:
    .quad 0
    .quad 0x00af9b000000ffff            # 64-bit code
    .quad 0x00cf9b000000ffff            # 32-bit code
    .quad 0x00cf93000000ffff            # data
.popsection
