# The whole bare guest. The host has written its mode to RAM; ring.rs describes the rings.
#
# Under QEMU it runs in 32-bit mode without paging. Assembled with PROCESS defined, it is a Linux
# program that maps its standard input where that RAM would be, and then runs the same instructions.
.intel_syntax noprefix
.set MODE, 0x100000
.set WORD_ADDRESS, 0x101000
.set SUBMISSIONS, 0x110000
.set RECEIVES, 0x120000
.set COMPLETIONS, 0x130000
.set LOCAL, 0x140000
.set REMOTE, 0x150000
.set CONFIGURATION_SPACE, 0xe0000000
.set REGISTERS, 0xc0000000

.set SLOTS, 1024
.set WRITE, 0
.set READ, 1
.set SEND, 2
.set INLINE, 4
.set SIGNALLED, 8
# The defaults of the benchmarks: -t, -r and -Q.
.set TX_DEPTH, 128
.set RX_DEPTH, 512
.set MODERATION, 100

# Throughout, esi counts the requests posted, ebp the receives, and edi the completions taken.

# Leaves in ecx the offset of slot `count` of a ring, and counts it.
.macro next_slot count, shift
    mov ecx, \count
    and ecx, SLOTS - 1
    shl ecx, \shift
    inc \count
.endm

# Posts two bytes. Inline ones are the request's number.
.macro post operation, local, remote
    next_slot esi, 6
    mov dword ptr [ecx + SUBMISSIONS + 4], \operation
    mov dword ptr [ecx + SUBMISSIONS + 8], 2
    mov dword ptr [ecx + SUBMISSIONS + 12], \local
    mov dword ptr [ecx + SUBMISSIONS + 16], \remote
    mov [ecx + SUBMISSIONS + 20], esi
    mov [ecx + SUBMISSIONS], esi
.endm

.macro post_receive
    next_slot ebp, 6
    mov dword ptr [ecx + RECEIVES + 8], 2
    mov dword ptr [ecx + RECEIVES + 12], REMOTE
    mov [ecx + RECEIVES], ebp
.endm

.macro take_completion
    next_slot edi, 5
9:  cmp [ecx + COMPLETIONS], edi
    jne 9b
.endm

.macro fill_receives
9:  post_receive
    cmp ebp, RX_DEPTH
    jb 9b
.endm

# Keeps TX_DEPTH requests in flight. ebx counts those that have completed, and edx counts down to the
# next signalled one. The completion of a receive has the identifier zero.
.macro stream operation
    mov edx, MODERATION
1:  lea eax, [ebx + TX_DEPTH]
    cmp esi, eax
    je 3f
    mov esp, \operation
    dec edx
    jnz 2f
    mov edx, MODERATION
    mov esp, \operation | SIGNALLED
2:  post esp, LOCAL, REMOTE
    jmp 1b
3:  take_completion
    mov eax, [ecx + COMPLETIONS + 4]
    test eax, eax
    jz 4f
    mov ebx, eax
    jmp 1b
4:  post_receive
    jmp 3b
.endm

.ifndef PROCESS
.section .note.pvh, "a", @note
.balign 4
.long 4, 8, 18
.asciz "Xen"
.quad _start
.endif

.text
.global _start
_start:
.ifdef PROCESS
    # mmap(MODE, 1 MiB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, 0, MODE)
    mov eax, 9
    mov edi, MODE
    mov esi, 0x100000
    mov edx, 3
    mov r10d, 0x11
    xor r8d, r8d
    mov r9d, MODE
    syscall
.else
.code32
.endif
    xor esi, esi
    xor edi, edi
    xor ebp, ebp
    xor ebx, ebx
    # The modes are numbered in this order, after zero, which exits.
    mov eax, [MODE]
.irp mode, bounce, find_doorbell, write_latency, read_latency, send_latency, write_rate, send_rate
    dec eax
    jz \mode
.endr
    out 0xf4, al

# The guest makes the word odd, and the host makes it even.
bounce:
    mov eax, [WORD_ADDRESS]
    test al, 1
    jnz bounce
    inc eax
    mov [WORD_ADDRESS], eax
    jmp bounce

find_doorbell:
    mov ebx, CONFIGURATION_SPACE - 0x8000
1:  add ebx, 0x8000
    cmp dword ptr [ebx], 0x11101af4
    jne 1b
    mov dword ptr [ebx + 0x10], REGISTERS
    mov dword ptr [ebx + 4], 2
    mov ebx, REGISTERS
ring:
    mov eax, [WORD_ADDRESS]
    mov dword ptr [ebx + 12], 0
2:  cmp eax, [WORD_ADDRESS]
    je 2b
    jmp ring

# Each end in turn writes to the other, which watches the last byte. A completion is taken only after
# the next post, while the guest would be waiting anyway.
.macro write_to remote
    post WRITE|INLINE|SIGNALLED, 0, \remote
.endm
.macro watch remote
8:  cmp [\remote], si
    jne 8b
.endm
write_latency:
    write_to REMOTE
1:  watch REMOTE
    write_to LOCAL
    take_completion
    watch LOCAL
    write_to REMOTE
    take_completion
    jmp 1b

read_latency:
    post READ|SIGNALLED, LOCAL, REMOTE
    take_completion
    jmp read_latency

# A SEND gives two completions. That of the receive comes first, and is answered at once.
send_latency:
    fill_receives
    post SEND|INLINE|SIGNALLED, 0, 0
1:  take_completion
    post_receive
    post SEND|INLINE|SIGNALLED, 0, 0
    take_completion
    jmp 1b

write_rate:
    stream WRITE

send_rate:
    fill_receives
    stream SEND
