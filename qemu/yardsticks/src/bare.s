# A whole guest, in 32-bit mode without paging. The host has written its mode to RAM.
.intel_syntax noprefix
.set MODE, 0x100000
.set BALL, 0x101000
.set CONFIGURATION_SPACE, 0xe0000000
.set REGISTERS, 0xc0000000

.section .note.pvh, "a", @note
.balign 4
.long 4, 8, 18
.asciz "Xen"
.quad _start

.text
.code32
.global _start
_start:
    cmp dword ptr [MODE], 1
    je bounce
    ja find_doorbell
    out 0xf4, al

# The guest makes the word odd, and the host makes it even.
bounce:
    mov eax, [BALL]
    test al, 1
    jnz bounce
    inc eax
    mov [BALL], eax
    jmp bounce

find_doorbell:
    mov ebx, CONFIGURATION_SPACE - 0x8000
1:  add ebx, 0x8000
    cmp dword ptr [ebx], 0x11101af4
    jne 1b
    mov dword ptr [ebx + 0x10], REGISTERS
    mov dword ptr [ebx + 4], 2
ring:
    mov eax, [BALL]
    mov dword ptr [REGISTERS + 12], 0
2:  cmp eax, [BALL]
    je 2b
    jmp ring
