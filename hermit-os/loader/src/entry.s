# From the PVH entry to Rust. The kernel keeps these page tables, and adds the RAM above 4 GiB.

.pushsection .note.boot, "a", @note
    .balign 4
    .long 4, 8, 18                      # name size, value size, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad loader_entry
.popsection

.pushsection .text.loader_entry, "ax"
.code32
.global loader_entry
loader_entry:
    cli
    cld

    # Four directories of large pages, present and writable, map the first 4 GiB to themselves.
    movl $.Llevel3 + 3, .Llevel4
    .irp gibibyte, 0, 1, 2, 3
    movl $.Llevel2 + 4096 * \gibibyte + 3, .Llevel3 + 8 * \gibibyte
    .endr
    mov $.Llevel2, %edi
    mov $0x83, %eax
.Lnext_page:
    mov %eax, (%edi)
    add $8, %edi
    add $0x200000, %eax
    jnc .Lnext_page

    # The first 2 MiB have small pages, since the kernel maps one again to start its processors.
    movl $.Llevel1 + 3, .Llevel2
    mov $.Llevel1, %edi
    mov $3, %eax
.Lnext_small_page:
    mov %eax, (%edi)
    add $8, %edi
    add $0x1000, %eax
    cmp $0x200000, %eax
    jb .Lnext_small_page

    mov $.Llevel4, %eax
    mov %eax, %cr3
    mov $0x620, %eax                    # PAE, SSE, SSE exceptions
    mov %eax, %cr4
    mov $0xc0000080, %ecx               # EFER
    rdmsr
    or $0x900, %eax                     # long mode, no-execute
    wrmsr
    mov $0x80010033, %eax               # paging, write protection, FPU, protection
    mov %eax, %cr0
    lgdt .Lgdt_pointer
    ljmp $8, $.Llong_mode

.code64
.Llong_mode:
    xor %eax, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov $.Lstack_top, %esp
    mov %ebx, %edi                      # the start information
    call {load}
.popsection

.pushsection .data.loader_entry, "aw"
    .balign 8
.Lgdt:
    .quad 0, 0x00af9b000000ffff         # 64-bit code
.Lgdt_pointer:
    .word 15
    .long .Lgdt
.popsection

.pushsection .bss.loader_entry, "aw", @nobits
    .balign 4096
.Llevel4: .skip 4096
.Llevel3: .skip 4096
.Llevel2: .skip 4 * 4096
.Llevel1: .skip 4096
    .skip 65536
.Lstack_top:
.popsection
