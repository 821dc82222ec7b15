/* With sandbox=true the guest may be hostile, so the tree becomes a boundary. A path is pinned
 * before the host sees it, and a call may concern no other process, socket or address. */
#include <dirent.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include "root.h"

#define NO_SYMLINKS 4 /* openat2's RESOLVE_NO_SYMLINKS, which covers those of /proc too */
#define IOPRIO_OF_PROCESS 1
#define SOCKET_IOCTLS 0x89
#define SOCKET_TYPE 0xf

bool is_sandbox;

static long open_without_links(const char *path, int flags)
{
    uint64_t how[] = {O_PATH | O_CLOEXEC | flags, 0, NO_SYMLINKS};
    long fd = syscall(SYS_openat2, AT_FDCWD, path, how, sizeof how);
    return fd < 0 ? -errno : fd;
}

void sandbox_start(void)
{
    long top = open_without_links("/", 0);
    DIR *listing = opendir(DESCRIPTORS);
    if (top < 0 || !listing)
        proxy_fail("use a node with Linux 5.13 or later", "%s cannot enforce sandbox=true", host_name());
    close(top);
    for (struct dirent *entry; (entry = readdir(listing));) { /* what the launcher or a shell left open */
        int fd = atoi(entry->d_name);
        if (fd > STDERR_FILENO && !fcntl(fd, F_GETFD)) {
            descriptor_take(fd);
            close(fd);
        }
    }
    closedir(listing);
    is_sandbox = true;
}

/* Whether the guest may change the open file's mode, times or names. */
static bool owns(int fd)
{
    char path[PATH_MAX];
    if (descriptor_path(fd, path))
        return false;
    const struct bind *bind = bind_with_source(path);
    return *path != '/' || after(path, "/memfd:") || (bind && bind->is_writable);
}

static bool only_reads(long number, const uint64_t *more)
{
    switch (number) {
    case SYS_openat:
        return !(more[0] & (O_ACCMODE | O_CREAT | O_TRUNC));
    case SYS_access: case SYS_faccessat: case SYS_faccessat2:
        return !(more[0] & W_OK);
    case SYS_stat: case SYS_lstat: case SYS_newfstatat: case SYS_statx: case SYS_statfs: case SYS_chdir:
    case SYS_readlink: case SYS_readlinkat: case SYS_inotify_add_watch:
    case SYS_getxattr: case SYS_lgetxattr: case SYS_listxattr: case SYS_llistxattr:
        return true;
    default:
        return false;
    }
}

/* A path that names one of the guest's descriptors gives no more rights than that has. */
static long pin_descriptor(struct place *place, int fd, long number, const uint64_t *more)
{
    char path[PATH_MAX];
    int flags = 0;
    long pinned = descriptor_pin(fd, &flags);
    if (pinned < 0)
        return pinned;
    snprintf(place->path, PATH_MAX, DESCRIPTORS "/%d", place->pinned = pinned);
    if (owns(pinned))
        return 0;
    /* With good timing, a guest can copy the proxy's descriptor of the folder above a bind. */
    if (flags & O_PATH && (descriptor_path(pinned, path) || !bind_with_source(path)))
        return -ENOENT;
    if (number != SYS_openat)
        return only_reads(number, more) ? 0 : -EROFS;
    int has = flags & O_ACCMODE;
    int wants = more[0] & O_TRUNC && !(more[0] & O_ACCMODE) ? O_RDWR : more[0] & O_ACCMODE;
    return (flags & O_PATH ? wants == O_RDONLY : has == O_RDWR || has == wants) ? 0 : -EACCES;
}

long sandbox_pin(struct place *place, long number, uint64_t *more, enum last_link last)
{
    char *path = place->path, name[NAME_MAX + 2];
    uint64_t fd;
    if (!*path)
        return only_reads(number, more) || owns(place->folder) ? 0 : -EROFS;
    if (after(path, DESCRIPTORS)) {
        const char *rest = parse_number(after(path, DESCRIPTORS "/"), &fd);
        if (!rest)
            return !path[strspn(path + strlen(DESCRIPTORS), "/.") + strlen(DESCRIPTORS)] && only_reads(number, more) ? 0 : -ENOENT;
        if (*rest || fd > INT_MAX)
            return -ENOTDIR;
        return last == FOLLOWS ? pin_descriptor(place, fd, number, more) : descriptor_is_guests(fd) ? 0 : -ENOENT;
    }
    const struct bind *bind = bind_with_source(path);
    if (!bind)
        return -ENOENT;
    bool is_top = !path[strlen(bind->source) + strspn(path + strlen(bind->source), "/")];
    bool uses_device = after(bind->source, "/dev/") && (number == SYS_openat || number == SYS_access);
    if (is_top && last == STOPS)
        return number == SYS_mkdir || number == SYS_mkdirat ? -EEXIST : -EBUSY;
    if (!bind->is_writable && !only_reads(number, more) && !uses_device)
        return -EROFS;
    if ((number == SYS_mknod || number == SYS_mknodat) && (S_ISCHR(more[0]) || S_ISBLK(more[0])))
        return -EPERM;

    /* The host gets a folder that is held open, and a last name that it will not follow. Where it
     * would follow one, it gets the file itself. */
    char *end = strchr(path, 0), *slash = memrchr(path, '/', end - path - 1);
    bool is_dot = !strcmp(slash, "/."), has_slash = end[-1] == '/';
    bool links = number == SYS_link || number == SYS_linkat;
    bool is_whole = is_dot || (has_slash && (last != STOPS || links)) || (last == FOLLOWS && number != SYS_openat);
    snprintf(name, sizeof name, "%s", !is_whole ? slash + 1 : is_dot || has_slash ? "." : "");
    if (!is_whole)
        slash[1] = 0;
    long pinned = open_without_links(path, *name ? O_DIRECTORY : 0);
    if (pinned < 0)
        return pinned;
    snprintf(path, PATH_MAX, DESCRIPTORS "/%d%s%s", place->pinned = pinned, *name ? "/" : "", name);
    if (number == SYS_openat)
        more[0] |= O_NOFOLLOW;
    return 0;
}

static bool is_itself(pid_t pid)
{
    return !pid || pid == getpid();
}

static bool is_launcher(int fd, const struct sockaddr_in *address, socklen_t size)
{
    int type = 0;
    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return address && size >= sizeof *address && type == SOCK_STREAM && address->sin_family == AF_INET &&
           address->sin_addr.s_addr == htonl(INADDR_LOOPBACK) &&
           ntohs(address->sin_port) == option_number("launcher_port", -1);
}

static bool may_open_socket(int family, int type, int protocol)
{
    type &= SOCKET_TYPE;
    return family == AF_UNIX || (family == AF_INET && (type == SOCK_STREAM || type == SOCK_DGRAM) &&
                                 (!protocol || protocol == IPPROTO_TCP || protocol == IPPROTO_UDP));
}

/* Of the host's interfaces there is only the loopback, without which Open MPI does not start. */
static long check_ioctl(unsigned command, void *data)
{
    struct ifreq loopback = {.ifr_name = "lo"};
    struct ifconf *list = data;
    switch (command) {
    case SIOCGIFCONF:
        memcpy(&loopback.ifr_addr, &(struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}}, sizeof loopback.ifr_addr);
        if (!list)
            return -EFAULT;
        list->ifc_len = !list->ifc_buf || list->ifc_len >= (int)sizeof loopback ? sizeof loopback : 0;
        if (list->ifc_buf)
            memcpy(list->ifc_buf, &loopback, list->ifc_len);
        return ANSWERED;
    case SIOCGIFFLAGS: case SIOCGIFINDEX: case SIOCGIFADDR: case SIOCGIFNETMASK: case SIOCGIFHWADDR: case SIOCGIFMTU:
        return data && !strcmp(data, loopback.ifr_name) ? 0 : -ENODEV;
    case TIOCSPGRP: case TIOCSTI:
        return -EPERM;
    default:
        return _IOC_TYPE(command) == SOCKET_IOCTLS ? -ENODEV : 0;
    }
}

static bool names_a_file(const struct signature *signature)
{
    for (int i = 0; i < 6; i++)
        if (signature->arg[i].kind == DESCRIPTOR || signature->arg[i].kind == PATH)
            return true;
    return false;
}

bool sandbox_needs_main_thread(const struct call *call)
{
    for (int i = 0; i < 6; i++)
        if (call->signature.arg[i].kind == PATH && !(call->buffer[i] && *call->buffer[i]))
            return true;
    switch (call->wire.number) {
    case SYS_fchmod: case SYS_fchown: case SYS_fsetxattr: case SYS_fremovexattr: case SYS_chdir: case SYS_fchdir:
        return true;
    default:
        return false;
    }
}

long sandbox_check(long number, const uint64_t arg[6])
{
    const struct signature *signature = signature_of(number);
    switch (number) {
    case SYS_socket: case SYS_socketpair:
        return may_open_socket(arg[0], arg[1], arg[2]) ? 0 : -EAFNOSUPPORT;
    case SYS_connect:
        return is_launcher(arg[0], (void *)arg[1], arg[2]) ? 0 : -EACCES;
    case SYS_bind: case SYS_listen: case SYS_accept: case SYS_accept4: case SYS_sendmmsg:
        return -EACCES;
    case SYS_sendto:
        return arg[4] ? -EACCES : 0;
    case SYS_sendmsg:
        return arg[1] && ((struct msghdr *)arg[1])->msg_name ? -EACCES : 0;
    case SYS_setsockopt:
        return (int)arg[1] == SOL_SOCKET || (int)arg[1] == IPPROTO_TCP ? 0 : -ENOPROTOOPT;
    case SYS_ioctl:
        return check_ioctl(arg[1], (void *)arg[2]);
    case SYS_fcntl:
        return (int)arg[1] == F_SETOWN_EX || ((int)arg[1] == F_SETOWN && !is_itself(arg[2])) ? -EPERM : 0;
    case SYS_fchmod: case SYS_fchown: case SYS_fsetxattr: case SYS_fremovexattr:
        return owns(arg[0]) ? 0 : -EROFS;
    case SYS_pidfd_send_signal:
        return -EBADF;
    case SYS_kill: case SYS_rt_sigqueueinfo:
        return (pid_t)arg[0] == getpid() ? 0 : -ESRCH;
    case SYS_getpgid: case SYS_getsid: case SYS_prlimit64:
        return is_itself(arg[0]) ? 0 : -ESRCH;
    case SYS_setpgid:
        return is_itself(arg[0]) && is_itself(arg[1]) ? 0 : -EPERM;
    case SYS_getpriority: case SYS_setpriority:
        return (int)arg[0] == PRIO_PROCESS && is_itself(arg[1]) ? 0 : -ESRCH;
    case SYS_ioprio_get: case SYS_ioprio_set:
        return (int)arg[0] == IOPRIO_OF_PROCESS && is_itself(arg[1]) ? 0 : -ESRCH;
    case SYS_capget:
        return arg[0] && !is_itself(((pid_t *)arg[0])[1]) ? -ESRCH : 0;
    case SYS_clock_gettime: /* a negative one is a process's */
        return (int)arg[0] < 0 ? -EINVAL : 0;
    case SYS_pipe: case SYS_pipe2: case SYS_memfd_create: case SYS_timerfd_create: case SYS_inotify_init:
    case SYS_inotify_init1: case SYS_getcwd: case SYS_umask: case SYS_uname: case SYS_getrandom: case SYS_sync:
    case SYS_getppid: case SYS_getpgrp: case SYS_setsid: case SYS_wait4: case SYS_waitid: case SYS_prctl:
    case SYS_getgroups: case SYS_getresuid: case SYS_getresgid: case SYS_personality:
    case SYS_sched_get_priority_max: case SYS_sched_get_priority_min:
        return 0;
    default: /* the proxy's own calls have no signature */
        return !signature || names_a_file(signature) ? 0 : -EPERM;
    }
}
