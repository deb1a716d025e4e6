# From the PVH entry (32-bit protected mode, no paging, no stack) to Rust.

.pushsection .note.boot, "a", @note
    .balign 4
    .long 4, 8, 18                      # name size, value size, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad hermit_app_pvh_entry
    .long 11, 0, {version}
    .asciz "hermit-app"                 # hermit_app_abi::NOTE_NAME
    .balign 4
.popsection

.pushsection .text.hermit_app_boot, "ax"
.code32
.global hermit_app_pvh_entry
hermit_app_pvh_entry:
    cli
    cld

    # The first GiB, present and writable, both at address 0 and at the base of RAM.
    movl $.Lboot_level3 + 3, .Lboot_level4
    movl $.Lboot_level3 + 3, .Lboot_level4 + 8 * ({ram_base} >> 39)
    movl $.Lboot_level2 + 3, .Lboot_level3
    mov $0x83, %eax                     # present, writable, large
    xor %ecx, %ecx
.Lmap_large_page:
    mov %eax, .Lboot_level2(, %ecx, 8)
    add ${large_page}, %eax
    inc %ecx
    cmp $512, %ecx
    jb .Lmap_large_page

    mov $.Lboot_level4, %eax
    mov %eax, %cr3
    mov $0x620, %eax                    # PAE, SSE, SSE exceptions
    mov %eax, %cr4
    mov $0xc0000080, %ecx               # EFER
    rdmsr
    or $0x900, %eax                     # long mode, no-execute
    wrmsr
    mov $0x80010033, %eax               # paging, write protection, FPU, protection; caches on
    mov %eax, %cr0
    lgdt .Lboot_gdt_pointer
    ljmp $8, $.Llong_mode

.code64
.Llong_mode:
    xor %eax, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    fninit

    # The top of the stack, as hermit_app_abi::Layout places it.
    mov $hermit_app_end + 2 * {large_page} - 1, %esp
    and $-{large_page}, %esp
    movabs ${ram_base}, %rax
    add %rax, %rsp
    xor %ebp, %ebp
    call {start}
.popsection

.pushsection .rodata.hermit_app_boot, "a"
    .balign 8
.Lboot_gdt:
    .quad 0
    .quad 0x00af9b000000ffff            # 64-bit code
.Lboot_gdt_pointer:
    .word 15
    .long .Lboot_gdt
.popsection

.pushsection .bss.hermit_app_boot, "aw", @nobits
    .balign 4096
.Lboot_level4: .skip 4096
.Lboot_level3: .skip 4096
.Lboot_level2: .skip 4096
.popsection
