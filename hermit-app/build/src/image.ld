/* Linux starts at ENTRY, QEMU at the address in the PVH note. */
ENTRY(hermit_app_process_entry)
EXTERN(hermit_app_pvh_entry memcpy)

PHDRS {
    text PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data PT_LOAD FLAGS(6);
    tls PT_TLS FLAGS(4);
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
    .init_array : ALIGN(8) {
        hermit_app_constructors = .;
        KEEP(*(.preinit_array))
        KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) SORT_BY_INIT_PRIORITY(.ctors.*)))
        KEEP(*(.init_array .ctors))
        hermit_app_constructors_end = .;
    } :rodata
    .fini_array : ALIGN(8) {
        hermit_app_destructors = .;
        KEEP(*(SORT_BY_INIT_PRIORITY(.fini_array.*) SORT_BY_INIT_PRIORITY(.dtors.*)))
        KEEP(*(.fini_array .dtors))
        hermit_app_destructors_end = .;
    } :rodata
    .eh_frame_hdr : { *(.eh_frame_hdr) } :rodata
    .eh_frame : { *(.eh_frame) } :rodata

    . = ALIGN(4K);
    hermit_app_data = .;
    /* The template of each thread's storage. Copies start on a page too, so alignments hold. */
    .tdata : { KEEP(*(.tdata.hermit_app_first)) *(.tdata .tdata.*) hermit_app_tdata_end = .; } :data :tls
    .tbss : { *(.tbss .tbss.* .tcommon) } :data :tls
    .data : { *(.data .data.*) } :data
    .got : { *(.got .got.plt) } :data
    .bss : { hermit_app_bss = .; *(.bss .bss.* COMMON) } :data
    hermit_app_end = .;

    /DISCARD/ : { *(.note.gnu.*) }
}

ASSERT(SIZEOF(.tdata) + SIZEOF(.tbss) <= 1M, "thread-local variables must fit in 1 MiB")
ASSERT(ADDR(.tdata) == hermit_app_data, "a thread-local variable is aligned to more than 4 KiB")
ASSERT(hermit_app_end <= 512M, "an image and its statics must fit in 512 MiB; use the heap")
