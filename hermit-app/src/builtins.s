.pushsection .text.hermit_app_builtins, "ax"
.global memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality, _Unwind_Resume

# Copies \width to 2 * \width bytes as two pieces that may overlap. Both are loaded before either
# is stored, so source and target may overlap too.
.macro copy_both_ends width, first, last
    mov \first, [rsi]
    mov \last, [rsi + rdx - \width]
    mov [rdi], \first
    mov [rdi + rdx - \width], \last
    ret
.endm

# Copies the 32 bytes at offset rcx.
.macro copy_block
    mov r8, [rsi + rcx]
    mov r9, [rsi + rcx + 8]
    mov r10, [rsi + rcx + 16]
    mov r11, [rsi + rcx + 24]
    mov [rdi + rcx], r8
    mov [rdi + rcx + 8], r9
    mov [rdi + rcx + 16], r10
    mov [rdi + rcx + 24], r11
.endm

# rdi: target, rsi: source, rdx: length
memcpy:
memmove:
    mov rax, rdi
    cmp rdx, 16
    ja .Lcopy_over_16
    cmp edx, 8
    jb .Lcopy_under_8
    copy_both_ends 8, r8, r9
.Lcopy_under_8:
    cmp edx, 4
    jb .Lcopy_under_4
    copy_both_ends 4, r8d, r9d
.Lcopy_under_4:
    cmp edx, 1
    jb .Lreturn
    je .Lcopy_1
    copy_both_ends 2, r8w, r9w
.Lcopy_1:
    copy_both_ends 1, r8b, r9b
.Lcopy_over_16:
    mov rcx, rdi
    sub rcx, rsi
    cmp rcx, rdx
    jb .Lcopy_backwards
    # The last, partial block is loaded first, before an overlapping store can change it.
    movups xmm1, [rsi + rdx - 16]
    cmp rdx, 32
    jbe .Lcopy_to_32
    movups xmm0, [rsi + rdx - 32]
    sub rdx, 32
    xor ecx, ecx
.Lcopy_next:
    copy_block
    add rcx, 32
    cmp rcx, rdx
    jb .Lcopy_next
    movups [rdi + rdx], xmm0
    movups [rdi + rdx + 16], xmm1
    ret
.Lcopy_backwards:
    movups xmm1, [rsi + rdx - 16]
    cmp rdx, 32
    jbe .Lcopy_to_32
    movups xmm0, [rsi]
    movups xmm1, [rsi + 16]
    lea rcx, [rdx - 32]
.Lcopy_previous:
    copy_block
    sub rcx, 32
    ja .Lcopy_previous
    movups [rdi], xmm0
    movups [rdi + 16], xmm1
    ret
.Lcopy_to_32:
    movups xmm0, [rsi]
    movups [rdi], xmm0
    movups [rdi + rdx - 16], xmm1
.Lreturn:
    ret

# rdi: target, sil: value, rdx: length
memset:
    mov rax, rdi
    movzx esi, sil
    movabs rcx, 0x0101010101010101
    imul rsi, rcx
    cmp rdx, 32
    jb .Lset_word
.Lset_block:
    mov [rdi], rsi
    mov [rdi + 8], rsi
    mov [rdi + 16], rsi
    mov [rdi + 24], rsi
    add rdi, 32
    sub rdx, 32
    cmp rdx, 32
    jae .Lset_block
.Lset_word:
    cmp edx, 8
    jb .Lset_byte
    mov [rdi], rsi
    add rdi, 8
    sub edx, 8
    jmp .Lset_word
.Lset_byte:
    sub edx, 1
    jb .Lreturn
    mov [rdi + rdx], sil
    jmp .Lset_byte

# rdi, rsi: the operands, rdx: length. Words find the difference, and bytes give its sign.
memcmp:
bcmp:
    xor ecx, ecx
    mov r8, rdx
    and r8, -16
    jz .Lcompare_byte
.Lcompare_words:
    mov rax, [rdi + rcx]
    mov r9, [rdi + rcx + 8]
    xor rax, [rsi + rcx]
    xor r9, [rsi + rcx + 8]
    or rax, r9
    jnz .Lcompare_byte
    add rcx, 16
    cmp rcx, r8
    jb .Lcompare_words
.Lcompare_byte:
    xor eax, eax
    cmp rcx, rdx
    je .Lreturn
    movzx eax, byte ptr [rdi + rcx]
    movzx r9d, byte ptr [rsi + rcx]
    inc rcx
    sub eax, r9d
    jz .Lcompare_byte
    ret

strlen:
    mov rax, -1
.Lnext_character:
    inc rax
    cmp byte ptr [rdi + rax], 0
    jne .Lnext_character
    ret

# The prebuilt `core` and `alloc` name these, but with `panic = "abort"` nothing unwinds.
rust_eh_personality:
_Unwind_Resume:
    ud2

.purgem copy_both_ends
.purgem copy_block
.popsection
