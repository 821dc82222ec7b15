/* The one way from a guest's call to the host's kernel. The arguments have been checked, and
 * signature_of says which are paths and descriptors. */
#include <sys/socket.h>

#include "root/root.h"
#include "saving.h"

long kernel_syscall(long number, const uint64_t arg[6])
{
    /* Programs open sockets of other kinds to ask about interfaces. confine.c allows only this one. */
    if (is_sandbox && number == SYS_socket)
        return aliased_syscall(number, (uint64_t[6]){AF_INET, SOCK_STREAM | (arg[1] & (SOCK_CLOEXEC | SOCK_NONBLOCK))});
    long result = changes_announce(number, arg);
    if (result)
        return result;
    result = aliased_syscall(number, arg);
    transcript_note(number, arg, result);
    return result;
}

long host_syscall(long number, const uint64_t arg[6])
{
    return root_is_in_use() ? root_syscall(number, arg) : kernel_syscall(number, arg);
}
