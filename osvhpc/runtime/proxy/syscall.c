/* The one way from a guest's call to the host's kernel. The arguments have been checked, and
 * signature_of says which are paths and descriptors. */
#include "saving.h"

long host_syscall(long number, const uint64_t arg[6])
{
    long result = changes_announce(number, arg);
    if (result)
        return result;
    result = aliased_syscall(number, arg);
    transcript_note(number, arg, result);
    return result;
}
