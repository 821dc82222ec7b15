/* A sandboxed proxy without Landlock and seccomp, so that they cannot hide a fault in its own checks.
 * It also pauses between a check and its call, so that a race between the two is often lost. */
#include "runtime.h"

void confine_proxy(void)
{
}

long __real_kernel_syscall(long number, const uint64_t arg[6]);
long __wrap_kernel_syscall(long number, const uint64_t arg[6])
{
    if (!is_main_thread)
        usleep(500);
    else if (number == SYS_umask) /* with which the guest lets a worker get that far */
        usleep(200);
    return __real_kernel_syscall(number, arg);
}
