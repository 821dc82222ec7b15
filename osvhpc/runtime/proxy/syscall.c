/* The one way from a guest's call to the host's kernel. The arguments have been checked, and
 * signature_of says which are paths and descriptors. */
#include "proxy.h"

long host_syscall(long number, const uint64_t arg[6])
{
    long result = changes_announce(number, arg);
    if (result)
        return result;
    result = syscall(number, arg[0], arg[1], arg[2], arg[3], arg[4], arg[5]);
    return result == -1 ? -errno : result;
}
