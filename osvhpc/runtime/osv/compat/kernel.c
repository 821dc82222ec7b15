/* Linux offers these services through stable interfaces. OSv has only functions of its own, so the
 * rest of the runtime reaches them through this file. */
#include "compat/kernel.h"

#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

#include "compat/osv_symbols.h"
#include "sys/rank.h"

/* OSv allocates a new copy of these two on each call. */
const char *kernel_version(void)
{
    static const char *version;
    return version = version ?: osv_version();
}

const char *kernel_command_line(void)
{
    static const char *line;
    return line = line ?: osv_cmdline();
}

void kernel_power_off(void)
{
    osv_power_off();
}

/* A TLB flush is the only interrupt that OSv lets a program send. */
void kernel_interrupt_other_cpus(void)
{
    osv_flush_all_cpus();
}

void *kernel_current_thread(void)
{
    return osv_current_thread();
}

int64_t kernel_thread_time(void *thread)
{
    return osv_thread_clock(thread);
}

void *kernel_allocate_for_device(size_t size)
{
    return osv_alloc_contiguous(GREATER(size, 2 * PAGE), PAGE, true);
}

uint64_t kernel_physical_address(void *memory)
{
    return osv_physical_address(memory);
}

bool kernel_handle_interrupt(unsigned irq, uint32_t (*handler)(void *))
{
    return !osv_take_interrupt(irq, handler, NULL);
}

bool native_program_start(char **arguments, long *thread)
{
    return !osv_execve(arguments[0], arguments, environ, thread, -1) || !errno;
}

bool native_program_finished(long thread)
{
    return osv_waittid(thread, NULL, WNOHANG);
}
