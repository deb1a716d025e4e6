ENTRY(loader_entry)
EXTERN(memcpy)

PHDRS {
    all PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = 1M;
    .text : { *(.text .text.*) } :all
    .note.boot : { KEEP(*(.note.boot)) } :all :note
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) } :all

    /* TCG traps every write to a page that holds code. */
    . = ALIGN(4K);
    .data : { *(.data .data.* .got .got.plt) } :all
    .bss : { *(.bss .bss.* COMMON) } :all

    /DISCARD/ : { *(.note.gnu.* .eh_frame* .gcc_except_table*) }
}

ASSERT(. <= 2M, "the kernel is loaded at 2 MiB")
