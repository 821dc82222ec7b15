/* The built-in guest has no system of its own. This makes the host's root its root. */
#include <arpa/inet.h>
#include <glob.h>
#include <net/if.h>
#include <net/route.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "fs/node_shm.h"
#include "guest.h"

/* guests/linux/builtin.py knows these names. Both mounts are the host's root. The first passes every
 * read and write to the host; the second caches, and is bound over the folders of software. */
#define SHARE_OPTIONS "trans=virtio,version=9p2000.L,msize=512000,access=any,cache="
#define ROOT "/host"
#define SOFTWARE "/software"
#define MODULES "/modules/*"
#define NEW_TIME_NAMESPACE 0x80 /* CLONE_NEWTIME, since Linux 5.6 */

bool has_node_shm;
static bool awaits_set_up;

static void load_modules(void)
{
    glob_t found = {0};
    glob(MODULES, 0, NULL, &found); /* their names put them in order */
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int fd = open(found.gl_pathv[i], O_RDONLY);
        if (syscall(SYS_finit_module, fd, "", 0) && errno != EEXIST)
            die("cannot load %s: %s", found.gl_pathv[i], strerror(errno));
        close(fd);
        unlink(found.gl_pathv[i]);
    }
    globfree(&found);
}

static void mount_at(const char *target, const char *type, const char *source, const char *options)
{
    if ((access(target, F_OK) && mkdir(target, 0755)) || mount(source, target, type, 0, options))
        die("cannot mount %s at %s: %s", source, target, strerror(errno));
}

void tune(const char *path, const char *value)
{
    int fd = open(path, O_WRONLY);
    if (fd >= 0) { /* else this kernel lacks the feature */
        write_all(fd, value, strlen(value));
        close(fd);
    }
}

static struct sockaddr address(uint32_t number)
{
    struct sockaddr result;
    memcpy(&result, &(struct sockaddr_in){AF_INET, 0, {htonl(number)}, {0}}, sizeof result);
    return result;
}

static void raise_interface(const char *name, uint32_t own, uint32_t mask, uint32_t gateway)
{
    int control = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifreq interface = {.ifr_addr = address(own)};
    strcpy(interface.ifr_name, name);
    MUST(ioctl(control, SIOCSIFADDR, &interface));
    interface.ifr_netmask = address(mask);
    MUST(ioctl(control, SIOCSIFNETMASK, &interface));
    interface.ifr_flags = IFF_UP | IFF_RUNNING;
    MUST(ioctl(control, SIOCSIFFLAGS, &interface));
    struct rtentry route = {.rt_dst = address(0), .rt_genmask = address(0),
                            .rt_gateway = address(gateway), .rt_flags = RTF_UP | RTF_GATEWAY};
    if (gateway)
        MUST(ioctl(control, SIOCADDRT, &route));
    close(control);
}

/* Open MPI's MPI_Wtime gives 0 while the monotonic clock is under a second, and under KVM a guest
 * boots sooner than that. A time namespace moves the clock on for all later processes. */
void boot_before_fork(void)
{
    struct timespec now;
    mount_at("/proc", "proc", "proc", "");
    MUST(clock_gettime(CLOCK_MONOTONIC, &now));
    if (!now.tv_sec && !unshare(NEW_TIME_NAMESPACE))
        tune("/proc/self/timens_offsets", "1 1 0\n7 1 0\n"); /* CLOCK_MONOTONIC, CLOCK_BOOTTIME */
}

void boot_as_init(void)
{
    static const char *const links[][2] = {
        {"/proc/self/fd", "/dev/fd"}, {"/proc/self/fd/0", "/dev/stdin"},
        {"/proc/self/fd/1", "/dev/stdout"}, {"/proc/self/fd/2", "/dev/stderr"},
    };
    mount_at("/dev", "devtmpfs", "devtmpfs", "");
    mount_at("/dev/shm", "tmpfs", "tmpfs", "mode=1777,size=100%");
    mount_at("/dev/pts", "devpts", "devpts", "mode=620,ptmxmode=666");
    mount_at("/sys", "sysfs", "sysfs", "");
    for (size_t i = 0; i < COUNT(links); i++)
        MUST(symlink(links[i][0], links[i][1]));
    tune("/proc/sys/kernel/modprobe", "\n");          /* the host's modules are another kernel's */
    tune("/proc/sys/kernel/yama/ptrace_scope", "0\n"); /* MPI copies between ranks */
    tune("/proc/sys/kernel/perf_event_paranoid", "-1\n"); /* one user has the whole guest */
    tune("/proc/sys/kernel/kptr_restrict", "0\n");
    /* Stores to a mapped file reach the host within about two seconds. */
    tune("/proc/sys/vm/dirty_expire_centisecs", "100\n");
    tune("/proc/sys/vm/dirty_writeback_centisecs", "100\n");
    load_modules();
    node_shm_install();
    raise_interface("lo", INADDR_LOOPBACK, IN_CLASSA_NET, 0);
    awaits_set_up = true;
}

static void mount_host(const struct request *request)
{
    uint64_t number;
    bool by_fuse = http_number(request, "file_port", &number);
    if (by_fuse) {
        int port = port_open(number);
        if (port < 0 || !port_await_host(port))
            die("the host's file proxy is not on port %lu", number);
        if (http_number(request, "window_at", &number))
            bounce_map(number);
        has_node_shm = http_parameter(request, "has_node_shm");
        fuse_mount_host(port, ROOT, SOFTWARE);
    } else {
        mount_at(ROOT, "9p", "host", SHARE_OPTIONS "mmap");
        if (http_parameter(request, "folder"))
            unlinked_keep_in(http_parameter(request, "folder"));
        mount_at(SOFTWARE, "9p", "software", SHARE_OPTIONS "loose");
    }
    MUST(mkdir(HOST_SHM, 0));
    mount(ROOT "/dev/shm", HOST_SHM, NULL, MS_BIND, NULL); /* if the host has none, saving to it fails */
    intercept((by_fuse ? 0 : FOR_9P) | (http_parameter(request, "host_sockets") ? FOR_SOCKETS : 0) |
              (http_parameter(request, "host_shm_in_use") ? FOR_SHM : 0));
}

/* Takes pairs of "bind" paths, and for each adapter a "network" of address, mask and gateway.
 * Files go by FUSE if there is a "file_port" for the proxy. Else they go by 9p, which uses
 * the guest's private "folder".
 * With "host_shm_in_use", ranks can remove the files that the host has in /dev/shm, and with
 * "host_sockets" they can connect to its servers. "has_node_shm" is given if guests share memory. */
void set_up(const struct request *request, struct response *response)
{
    uint64_t network[3];
    if (!awaits_set_up) {
        http_fail(response, 409, "this guest needs no set-up, or has had it");
        return;
    }
    awaits_set_up = false;
    tune("/proc/sys/kernel/core_pattern", http_parameter(request, "core_pattern") ?: "core");
    mount_host(request);
    char **binds = http_list(request, "bind");
    for (char **pair = binds; pair[0] && pair[1]; pair += 2)
        if (mount(pair[0], pair[1], NULL, MS_BIND | MS_REC, NULL))
            die("cannot bind %s at %s: %s", pair[0], pair[1], strerror(errno));
    http_free_list(binds);
    char **networks = http_list(request, "network"), name[] = "eth0";
    for (char **text = networks; parse_numbers(*text, network, COUNT(network)); text++, name[3]++)
        raise_interface(name, network[0], network[1], network[2]);
    http_free_list(networks);
    MUST(chdir(ROOT));
    MUST(mount(".", "/", NULL, MS_MOVE, NULL));
    MUST(chroot("."));
    /* This waits only on a kernel without time namespaces. */
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){.tv_sec = 1}, NULL);
}
