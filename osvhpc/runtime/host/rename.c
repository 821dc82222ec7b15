/* Preloaded into an MPI launcher's daemon on the host, so that it reports its guest's host name.
 * Open MPI would otherwise think that all the daemons on a host belong to one node. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

static char name[sizeof((struct utsname *)0)->nodename];

/* This library is first in LD_PRELOAD. The daemon's children get the list without it. */
__attribute__((constructor)) static void take_name(void)
{
    const char *others = strchr(getenv("LD_PRELOAD") ?: "", ':');
    snprintf(name, sizeof name, "%s", getenv("OSVHPC_HOSTNAME") ?: "");
    if (others && others[1])
        setenv("LD_PRELOAD", others + 1, 1);
    else
        unsetenv("LD_PRELOAD");
    unsetenv("OSVHPC_HOSTNAME");
    unsetenv("OSVHPC_RENAMER");
}

int uname(struct utsname *names)
{
    if (syscall(SYS_uname, names))
        return -1;
    if (*name)
        strcpy(names->nodename, name);
    return 0;
}

int gethostname(char *to, size_t size)
{
    struct utsname names;
    if (uname(&names))
        return -1;
    if ((size_t)snprintf(to, size, "%s", names.nodename) < size)
        return 0;
    errno = ENAMETOOLONG;
    return -1;
}
