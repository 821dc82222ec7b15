/* For some calls a command decides what the other arguments are. Only the commands that are listed
 * here are made, since an unknown one may take a number for a pointer. */
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "ioctls.h"
#include "proxy.h"

#define LAST_LEVEL 300 /* of socket options, with room to spare */

static long check_ioctl(struct call *call)
{
    const struct forwarded_ioctl *known = forwarded_ioctl(call->wire.value[1]);
    if (!known)
        return -ENOTTY;
    if (known->input || known->output)
        call->signature.arg[2] = (struct argument){UPDATES, GREATER(known->input, known->output)};
    return 0;
}

static long check_fcntl(struct call *call)
{
    switch ((int)call->wire.value[1]) {
    case F_GETLK: case F_SETLK: case F_SETLKW: case F_OFD_GETLK: case F_OFD_SETLK: case F_OFD_SETLKW:
        call->signature.arg[2] = (struct argument){UPDATES, sizeof(struct flock)};
        return 0;
    case F_GETOWN_EX: case F_SETOWN_EX:
        call->signature.arg[2] = (struct argument){UPDATES, sizeof(struct f_owner_ex)};
        return 0;
    case F_DUPFD:
        call->signature.traits |= OPENS;
        return 0;
    case F_GETFL: case F_SETFL: case F_GETOWN: case F_SETOWN: case F_GETSIG: case F_SETSIG: case F_NOTIFY:
    case F_GETLEASE: case F_SETLEASE: case F_GETPIPE_SZ: case F_SETPIPE_SZ: case F_ADD_SEALS: case F_GET_SEALS:
    case 1028: /* F_CREATED_QUERY */
        return 0;
    default:
        return -EINVAL;
    }
}

static long check_prctl(const struct call *call)
{
    int command = call->wire.value[0];
    return command == PR_SET_PDEATHSIG || command == PR_CAPBSET_READ || command == PR_SET_CHILD_SUBREAPER ? 0 : -EINVAL;
}

/* Most options are plain bytes. Those left out hold pointers or descriptors, or have a size
 * of their own which the kernel prefers to the caller's. */
static bool is_plain_option(int level, int name, bool sets)
{
    enum { NETLINK = 270, FIRST_NETFILTER = 64, LAST_IPV6_NETFILTER = 65, IPV6_MATCH = 68, IPV6_TARGET = 69,
           FIRST_IPV6_ROUTER = 200, ZEROCOPY_RECEIVE = 35, LAST_TCP = 37, LAST_SOCKET = 76 };
    switch (level) {
    case SOL_SOCKET:
        return name <= LAST_SOCKET && name != SO_ATTACH_FILTER &&
               (name < SO_ATTACH_BPF || name > SO_ATTACH_REUSEPORT_EBPF);
    case IPPROTO_IP:
        return name < FIRST_NETFILTER && (sets || (name != IP_MSFILTER && name != MCAST_MSFILTER));
    case IPPROTO_IPV6:
        return (name < FIRST_NETFILTER || name > LAST_IPV6_NETFILTER) && name != IPV6_MATCH && name != IPV6_TARGET &&
               name < FIRST_IPV6_ROUTER && (sets || name != MCAST_MSFILTER);
    case IPPROTO_TCP:
        return name <= LAST_TCP && name != ZEROCOPY_RECEIVE;
    default:
        return level == IPPROTO_UDP || level == NETLINK;
    }
}

long command_check(struct call *call)
{
    const uint64_t *value = call->wire.value;
    switch (call->wire.number) {
    case SYS_ioctl:
        return check_ioctl(call);
    case SYS_fcntl:
        return check_fcntl(call);
    case SYS_prctl:
        return check_prctl(call);
    case SYS_sysfs:
        call->signature.arg[1] = (struct argument){(int)value[0] == 1 ? STRING : NUMBER, 0};
        return 0;
    case SYS_getsockopt:
        if ((unsigned)value[1] > LAST_LEVEL)
            return -EOPNOTSUPP;
        /* fall through */
    case SYS_setsockopt:
        return is_plain_option(value[1], value[2], call->wire.number == SYS_setsockopt) ? 0 : -ENOPROTOOPT;
    default:
        return 0;
    }
}
