/* Linux starts at ENTRY, QEMU at the address in the PVH note. */
ENTRY(hermit_app_process_entry)
EXTERN(hermit_app_pvh_entry memcpy)

PHDRS {
    text PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data PT_LOAD FLAGS(6);
    note PT_NOTE FLAGS(4);
    stack PT_GNU_STACK FLAGS(6);
}

SECTIONS {
    . = 2M; /* hermit_app_abi::IMAGE */
    .text : { *(.text .text.*) } :text

    /* TCG traps every write to a page that holds code, so data starts on a page of its own. */
    . = ALIGN(4K);
    hermit_app_rodata = .;
    .note.boot : { KEEP(*(.note.boot)) } :rodata :note
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.* .gcc_except_table*) } :rodata
    .eh_frame_hdr : { *(.eh_frame_hdr) } :rodata
    .eh_frame : { *(.eh_frame) } :rodata

    . = ALIGN(4K);
    hermit_app_data = .;
    .data : { *(.data .data.*) } :data
    .got : { *(.got .got.plt) } :data
    .bss : { *(.bss .bss.* COMMON) } :data
    hermit_app_end = .;

    /DISCARD/ : { *(.note.gnu.*) }
}

ASSERT(hermit_app_end <= 512M, "an image and its statics must fit in 512 MiB; use the heap")
