/* The code that arch/xstate_selftest.c runs as if it were a rank's. It needs no stack.
 *
 * rbx: the XSAVE components    rdi: an area to load them from    rsi: one to store them in
 * r8: a page to touch          r9: the label of an instruction to try */
.macro export name
    .globl \name
    .hidden \name
\name:
.endm

    .text
export probe_start
    mov %ebx, %eax
    xor %edx, %edx
    xrstor64 (%rdi)
    movb $1, (%r8)
    jmp *%r9

export probe_avx512
    vmovdqu64 %zmm31, (%r8)
    jmp probe_no_instruction

export probe_amx
    xor %ecx, %ecx
    mov %r8, %rax
    .byte 0xc4, 0xe2, 0x7a, 0x4b, 0x04, 0x08 /* tilestored %tmm0, (%rax,%rcx): new to RHEL 8's as */

export probe_no_instruction
    syscall
    mov %ebx, %eax
    xor %edx, %edx
    xsave64 (%rsi)
    syscall

    .section .note.GNU-stack, "", @progbits
