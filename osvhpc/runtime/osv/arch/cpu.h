/* A rank's registers, and the ways between its code and the runtime. */
#pragma once

#include "arch/xstate.h"

#define CPU_RIP 128
#define CPU_RFLAGS 136
#define CPU_RSP 120
#define CPU_FS 144
#define CPU_KERNEL_SP 152
#define CPU_KERNEL_FS 160
#define CPU_KERNEL_GS 168
#define CPU_TRAP 176
#define CPU_ERROR 184
#define CPU_ADDRESS 192
#define CPU_ATTENTION 200
#define CPU_XSTATE 208
#define CPU_KERNEL_CR3 216

#define USER_CS 0x73 /* beyond OSv's own segments */
#define USER_SS 0x7b

#define DEFAULT_RFLAGS 0x202
#define TRAP_STUB_SIZE 16

/* Why cpu_run returned. */
#define LEFT_FOR_CALL 0
#define LEFT_FOR_ATTENTION 1
#define LEFT_FOR_FAULT 2

#ifndef __ASSEMBLER__
#include <stdatomic.h>
#include <stdint.h>

/* In the order of Linux's struct sigcontext. */
struct registers {
    uint64_t r8, r9, r10, r11, r12, r13, r14, r15;
    uint64_t rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, rflags;
};

struct cpu {
    struct registers regs;
    uint64_t fs;
    uint64_t kernel_sp, kernel_fs, kernel_gs;
    uint64_t trap, error, address; /* of the last fault */
    atomic_int attention;          /* set to fetch the thread back from the rank's code */
    struct xstate *xstate;
    uint64_t kernel_cr3;           /* if not 0, OSv needs these page tables back */
    struct page_table *page_table; /* NULL for OSv's own */
};

extern int cpu_count;
extern bool cpu_has_native_programs;

void cpu_install(void);
/* Gives ranks these XSAVE components. Only this CPU has them until cpu_install ends. */
void cpu_enable_here(uint64_t components);
/* Call it before OSv's own loader runs a program, whose registers only OSv would save. */
void cpu_admit_native_programs(void);
/* Keeps this thread on one CPU or, with a negative CPU, lets it move. */
void cpu_pin(int cpu);
/* Runs the rank's code until it needs the runtime. */
int cpu_run(struct cpu *cpu);

/* arch/paging.c */
void paging_enter(struct cpu *cpu);
void paging_leave_here(void); /* gives this CPU OSv's own page tables */

/* compat/assumptions.c */
void assumptions_check(void);
void require_of_osv(bool holds, const char *otherwise);

/* compat/fpu_hooks.c */
void fpu_hooks_install(void);

/* arch/xstate_selftest.c */
struct request;
struct response;
void selftest_run(void); /* on one CPU, which has the runtime's handlers */
void selftest_describe(const struct request *request, struct response *response);
#endif
