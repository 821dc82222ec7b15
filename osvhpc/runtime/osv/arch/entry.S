/* Linux gives a program the FS register for its thread-local data; OSv keeps it for its own.
 * So every way from a rank's code into the kernel leads through here, and swaps FS.
 *
 * While a rank's code runs, GS holds the address of its struct cpu plus one. OSv's own GS is
 * never odd, so that bit tells whose code was interrupted.
 *
 * OSv does not save registers beyond AVX's when it changes threads, so the rank's whole vector
 * state is saved and loaded here too. All swaps run with interrupts off. */
#include "arch/cpu.h"

.macro each_register do
    .set offset, 0
    .irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx
    \do \name, offset
    .set offset, offset + 8
    .endr
.endm
.macro save name, offset
    mov %\name, %gs:\offset - 1
.endm
.macro load name, offset
    mov %gs:\offset - 1, %\name
.endm

/* Saves the rank's registers, gives FS, GS and perhaps the page tables back to OSv, and leaves the
 * struct cpu in rbx. */
.macro leave_rank
    each_register save
    rdgsbase %rbx
    dec %rbx
    rdfsbase %rax
    mov %rax, CPU_FS(%rbx)
    mov CPU_KERNEL_FS(%rbx), %rax
    wrfsbase %rax
    mov CPU_KERNEL_GS(%rbx), %rax
    wrgsbase %rax
    mov CPU_KERNEL_CR3(%rbx), %rax
    test %rax, %rax
    jz 8f
    mov %rax, %cr3
8:  cld
.endm

/* Puts the components that ranks have in edx:eax. If OSv runs programs of its own, XCR0 first
 * gets those of them that are in the mask. */
.macro select_components mask
    xor %edx, %edx
    cmpb $0, cpu_has_native_programs(%rip)
    je 9f
    mov xstate_enabled(%rip), %eax
    and $\mask, %eax
    xor %ecx, %ecx
    xsetbv
9:  mov xstate_enabled(%rip), %eax
.endm

/* Saves the rank's vector state, and leaves the FPU as compiled code expects it. */
.macro save_xstate
    mov CPU_XSTATE(%rbx), %rcx
    mov xstate_enabled(%rip), %eax
    xor %edx, %edx
    xsaveopt64 (%rcx)
    select_components XSTATE_OF_OSV
    fninit
    ldmxcsr default_mxcsr(%rip)
.endm

.macro export name
    .globl \name
    .hidden \name
\name:
.endm

    .text
export cpu_run
    .irp name, rbx, rbp, r12, r13, r14, r15
    push %\name
    .endr
    sub $8, %rsp /* aligns it for a call */
    mov %rdi, %rbx
    mov %rsp, CPU_KERNEL_SP(%rbx)
    rdfsbase %rax
    mov %rax, CPU_KERNEL_FS(%rbx)
/* OSv's handler of an interrupt returns here. */
trap_handled:
    cli
    mov $LEFT_FOR_ATTENTION, %edi
    cmpl $0, CPU_ATTENTION(%rbx)
    jne return_to_runtime
    mov %rbx, %rdi
    call paging_enter
    select_components -1
    mov CPU_XSTATE(%rbx), %rcx
    xrstor64 (%rcx)
    rdgsbase %rax /* differs by CPU, and the thread may have moved */
    mov %rax, CPU_KERNEL_GS(%rbx)
    push $USER_SS
    push CPU_RSP(%rbx)
    push CPU_RFLAGS(%rbx)
    push $USER_CS
    push CPU_RIP(%rbx)
    mov CPU_FS(%rbx), %rax
    wrfsbase %rax
    inc %rbx
    wrgsbase %rbx
    each_register load
    iretq

return_to_runtime:
    sti
    mov %edi, %eax
    add $8, %rsp
    .irp name, r15, r14, r13, r12, rbp, rbx
    pop %\name
    .endr
    ret

export cpu_syscall_entry
    rdgsbase %r11 /* the only free register: the instruction itself overwrites it */
    test $1, %r11b
    mov $DEFAULT_RFLAGS, %r11d
    jnz 1f
    sti
    jmp *cpu_osv_syscall(%rip)
1:  leave_rank
    mov %rcx, CPU_RIP(%rbx)
    mov %r11, CPU_RFLAGS(%rbx)
    mov %rsp, CPU_RSP(%rbx)
    mov CPU_KERNEL_SP(%rbx), %rsp
    save_xstate
    mov $LEFT_FOR_CALL, %edi
    jmp return_to_runtime

/* The stack holds the vector, perhaps an error code, and the hardware's frame. OSv is shown a
 * frame that leads back to trap_handled, so to it the runtime was interrupted. */
.macro trap code_size
    push %rax
    rdgsbase %rax
    test $1, %al
    pop %rax
    jz to_osv
    leave_rank
    save_xstate
    .if \code_size
    mov 8(%rsp), %rax
    mov %rax, CPU_ERROR(%rbx)
    mov %cr2, %rax
    mov %rax, CPU_ADDRESS(%rbx)
    .endif
    lea 8 + \code_size(%rsp), %rsi
    jmp divert
.endm
trap_with_code:
    trap 8
trap_without_code:
    trap 0

divert:
    lea trap_handled(%rip), %rax
    xchg %rax, (%rsi)
    mov %rax, CPU_RIP(%rbx)
    mov $DEFAULT_RFLAGS, %eax
    xchg %rax, 16(%rsi)
    mov %rax, CPU_RFLAGS(%rbx)
    mov CPU_KERNEL_SP(%rbx), %rax
    xchg %rax, 24(%rsi)
    mov %rax, CPU_RSP(%rbx)
    mov %cs, %eax
    mov %rax, 8(%rsi)
    movq $0, 32(%rsi) /* ring 0 needs no stack segment */
    mov (%rsp), %rax
    mov %rax, CPU_TRAP(%rbx)
    cmp $32, %eax
    jae to_osv
    /* NMI, double fault and machine check are OSv's. The rest are the rank's. */
    mov $(1 << 2 | 1 << 8 | 1 << 18), %ecx
    bt %eax, %ecx
    jc to_osv
    mov CPU_KERNEL_SP(%rbx), %rsp
    mov $LEFT_FOR_FAULT, %edi
    jmp return_to_runtime

to_osv:
    push %rax
    push %rcx
    mov 16(%rsp), %rax
    lea cpu_osv_traps(%rip), %rcx
    mov (%rcx, %rax, 8), %rax
    mov %rax, 16(%rsp)
    pop %rcx
    pop %rax
    ret

    .balign TRAP_STUB_SIZE
export cpu_trap_stubs
    .set vector, 0
    .rept 256
    .balign TRAP_STUB_SIZE
    push $vector
    .if vector == 8 || (vector >= 10 && vector <= 14) || vector == 17
    jmp trap_with_code
    .else
    jmp trap_without_code
    .endif
    .set vector, vector + 1
    .endr

    .balign 4
default_mxcsr:
    .long DEFAULT_MXCSR

/* Asks OSv's loader to map the whole runtime at once: the code above cannot take a page fault. */
    .section .note.osv-mlock, "a"
    .long 0, 0, 0
    .section .note.GNU-stack, "", @progbits
