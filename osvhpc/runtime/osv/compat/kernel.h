/* Services of the OSv kernel that POSIX has no name for. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* compat/kernel.c */
const char *kernel_version(void);
const char *kernel_command_line(void);
void kernel_power_off(void);
/* Interrupts every other CPU that runs a program, and waits until each has noticed. */
void kernel_interrupt_other_cpus(void);

/* A thread's CPU time in nanoseconds. OSv's clock_gettime searches the table of threads with no lock,
 * and crashes if another thread starts or ends meanwhile. */
void *kernel_current_thread(void);
int64_t kernel_thread_time(void *thread);

/* For a device driver. The memory is physically contiguous and starts on a page boundary. */
void *kernel_allocate_for_device(size_t size);
uint64_t kernel_physical_address(void *memory);
/* HANDLER runs in a kernel thread, whose TLB may be stale: it must never touch a rank's memory. */
bool kernel_handle_interrupt(unsigned irq, uint32_t (*handler)(void *));

/* Native programs are those that use OSv's own loader and libc. This starts one in an ELF namespace
 * of its own. */
bool native_program_start(char **arguments, long *thread);
bool native_program_finished(long thread);

/* compat/libc_start.c: runs a native program in this thread, which may end with it. */
void native_program_run(const char *path, char **arguments, int count, atomic_int *status);

/* compat/interrupt_table.c: puts arch/entry.S in front of OSv's handlers on the current CPU. */
void interrupt_table_install_here(void);

/* compat/user_mode.c: lets the current CPU run code in ring 3. */
void user_mode_install_here(void);
