/* The second wall of a sandbox: the host's kernel confines the proxy, and QEMU, in case a guest finds
 * a fault in either. Landlock limits their files, TCP ports and signals, and seccomp their calls. */
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sched.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "proxy.h"

/* The host's headers may be older than Landlock. */
enum { CREATE_RULESET = 444, ADD_RULE, RESTRICT_SELF };
enum { ASK_VERSION = 1, RULE_PATH = 1, RULE_PORT = 2, BIND_TCP = 1, CONNECT_TCP = 2, SOCKETS_AND_SIGNALS = 3 };
enum { EXECUTE = 1, WRITE_FILE = 2, READ_FILE = 4, READ_FOLDER = 8, MAKE_CHARACTER_DEVICE = 64,
       MAKE_BLOCK_DEVICE = 2048, REFER = 8192, TRUNCATE = 16384 };
#define ON_FILES (EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE)
#define TO_READ (READ_FILE | READ_FOLDER)
#define TO_WRITE (~(uint64_t)(EXECUTE | MAKE_CHARACTER_DEVICE | MAKE_BLOCK_DEVICE))
#define NO_SYMLINKS 4
#define LAST_KNOWN_CALL 462
#define NEW_NAMESPACES 0x7e020080

static int ruleset;
static long version;
static uint64_t handled;

static void require(bool holds, const char *what)
{
    if (!holds)
        proxy_fail("use a node with Linux 5.13 or later, booted with landlock among its lsm=",
                   "%s cannot enforce sandbox=true: %s: %s", host_name(), what, strerror(errno));
}

static void start_rules(void)
{
    version = syscall(CREATE_RULESET, NULL, 0, ASK_VERSION);
    handled = (version >= 3 ? 2 * TRUNCATE : version == 2 ? TRUNCATE : REFER) - 1;
    uint64_t limits[] = {handled, version >= 4 ? BIND_TCP | CONNECT_TCP : 0, version >= 6 ? SOCKETS_AND_SIGNALS : 0};
    require(version > 0 && (ruleset = syscall(CREATE_RULESET, limits, sizeof limits, 0)) >= 0, "Landlock");
}

/* It fails for a pipe, a socket or a memfd, which need no rule. */
static void allow_open_file(int fd, uint64_t rights)
{
    struct stat status;
    if (fstat(fd, &status))
        return;
    struct __attribute__((packed)) {
        uint64_t rights;
        int32_t fd;
    } rule = {rights & handled & (S_ISDIR(status.st_mode) ? ~0UL : ON_FILES), fd};
    syscall(ADD_RULE, ruleset, RULE_PATH, &rule, 0);
}

/* A rule holds for an inode, and /proc makes a file's anew unless somebody keeps it open. */
static void allow_path(const char *path, uint64_t rights, bool follows_links)
{
    uint64_t how[] = {O_PATH | O_CLOEXEC, 0, follows_links ? 0 : NO_SYMLINKS};
    int fd = syscall(SYS_openat2, AT_FDCWD, path, how, sizeof how);
    allow_open_file(fd, rights);
    if (after(path, "/proc/"))
        descriptor_set_aside(fd);
    else
        close(fd);
}

static struct buffer filter;
#define ADD(...) buffer_add(&filter, (struct sock_filter[]){__VA_ARGS__}, sizeof((struct sock_filter[]){__VA_ARGS__}))
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define JUMP(test, value, if_so, if_not) BPF_JUMP(BPF_JMP | test | BPF_K, value, if_so, if_not)
#define RETURN(error) BPF_STMT(BPF_RET | BPF_K, error ? SECCOMP_RET_ERRNO | error : SECCOMP_RET_ALLOW)

static void decide(unsigned number, int error)
{
    ADD(JUMP(BPF_JEQ, number, 0, 1), RETURN(error));
}

/* Fails a call unless the bits MASK of a 32-bit word of its arguments are VALUE. Each has two words. */
static void insist(unsigned number, unsigned word, uint32_t mask, uint32_t value, int error)
{
    ADD(JUMP(BPF_JEQ, number, 0, 5), BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 4 * word),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask), JUMP(BPF_JEQ, value, 1, 0), RETURN(error), LOAD(nr));
}

static void start_filter(void)
{
    ADD(LOAD(arch), JUMP(BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0), RETURN(ENOSYS), LOAD(nr),
        JUMP(BPF_JGT, LAST_KNOWN_CALL, 0, 1), RETURN(ENOSYS));
    decide(SYS_clone3, ENOSYS); /* its flags are out of a filter's sight, and glibc then uses clone */
    insist(SYS_clone, 0, NEW_NAMESPACES, 0, EPERM);
    insist(SYS_prlimit64, 0, ~0u, 0, ESRCH);
    ADD(JUMP(BPF_JEQ, SYS_ioctl, 0, 5), LOAD(args[1]), JUMP(BPF_JEQ, TIOCSTI, 1, 0), JUMP(BPF_JEQ, TIOCLINUX, 0, 1),
        RETURN(EPERM), LOAD(nr));
}

static void enforce(int otherwise)
{
    ADD(RETURN(otherwise));
    struct sock_fprog program = {filter.size / sizeof *program.filter, (void *)filter.data};
    require(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !syscall(RESTRICT_SELF, ruleset, 0), "Landlock");
    require(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "seccomp");
    close(ruleset);
    buffer_free(&filter);
}

static void allow_guests_files(void)
{
    struct stat status;
    const char *source;
    for (size_t i = 0; (source = option("source", i)); i++) {
        bool is_writable = atoi(option("writable", i) ?: "0") || (!lstat(source, &status) && S_ISCHR(status.st_mode));
        if (*source && !after(source, "/proc/self"))
            allow_path(source, is_writable ? TO_WRITE : TO_READ, false);
    }
    allow_path("/proc", READ_FOLDER, false);
    for (int fd = 0; fd <= STDERR_FILENO; fd++) { /* for /dev/stdout and its like */
        int access = fcntl(fd, F_GETFL) & O_ACCMODE;
        if (!fstat(fd, &status) && !S_ISDIR(status.st_mode))
            allow_open_file(fd, (access != O_WRONLY ? READ_FILE : 0) | (access != O_RDONLY ? WRITE_FILE | TRUNCATE : 0));
    }
}

void confine_proxy(void)
{
    static const unsigned own[] = {
        SYS_brk, SYS_clock_nanosleep, SYS_clone, SYS_close, SYS_dup, SYS_dup2, SYS_epoll_create1,
        SYS_epoll_ctl, SYS_epoll_wait, SYS_eventfd2, SYS_exit, SYS_exit_group, SYS_futex, SYS_getegid, SYS_geteuid,
        SYS_getgid, SYS_getpid, SYS_getppid, SYS_getrusage, SYS_gettid,
        SYS_gettimeofday, SYS_getuid, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap, SYS_nanosleep,
        SYS_openat2, SYS_poll, SYS_ppoll, SYS_preadv, SYS_pwritev, SYS_readlink, SYS_readv, SYS_restart_syscall,
        SYS_rseq, SYS_rt_sigaction, SYS_rt_sigpending, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait,
        SYS_sched_getaffinity, SYS_sched_yield, SYS_set_robust_list, SYS_setsid, SYS_sigaltstack, SYS_signalfd4,
        SYS_tgkill, SYS_time, SYS_timer_create, SYS_timer_settime, SYS_wait4, SYS_writev};
    start_rules();
    allow_guests_files();
    if (version >= 4 && option_number("launcher_port", 0))
        syscall(ADD_RULE, ruleset, RULE_PORT, (uint64_t[]){CONNECT_TCP, option_number("launcher_port", 0)}, 0);

    /* Landlock has no say over UDP or a unix socket's path, so there are only TCP sockets and pairs. */
    start_filter();
    insist(SYS_socket, 0, ~0u, AF_INET, EAFNOSUPPORT);
    insist(SYS_socket, 2, ~(SOCK_CLOEXEC | SOCK_NONBLOCK), SOCK_STREAM, EAFNOSUPPORT);
    insist(SYS_socket, 4, ~IPPROTO_TCP, 0, EPROTONOSUPPORT);
    insist(SYS_socketpair, 2, ~(SOCK_CLOEXEC | SOCK_NONBLOCK | (SOCK_STREAM ^ SOCK_SEQPACKET)), SOCK_STREAM, EACCES);
    insist(SYS_sendto, 6, MSG_FASTOPEN, 0, EACCES);
    insist(SYS_sendmsg, 4, MSG_FASTOPEN, 0, EACCES);
    decide(SYS_bind, EACCES);
    decide(SYS_listen, EACCES);
    decide(SYS_process_vm_readv, 0); /* Landlock keeps it from others' memory */
    for (size_t i = 0; i < COUNT(own); i++)
        decide(own[i], 0);
    for (unsigned number = 0; number <= LAST_KNOWN_CALL; number++)
        if (signature_of(number))
            decide(number, 0);
    enforce(ENOSYS);
}

/* QEMU's own needs vary with its build, so for it the filter lists what is refused. */
void confine_and_run(char **words)
{
    static const unsigned refused[] = {
        SYS_add_key, SYS_bpf, SYS_chmod, SYS_chown, SYS_fchmod, SYS_fchmodat, SYS_fchmodat2, SYS_fchown, SYS_fchownat,
        SYS_fremovexattr, SYS_fsetxattr, SYS_futimesat, SYS_io_uring_setup, SYS_keyctl, SYS_kill, SYS_lchown,
        SYS_lremovexattr, SYS_lsetxattr, SYS_mq_open, SYS_msgget, SYS_msgrcv, SYS_msgsnd, SYS_perf_event_open,
        SYS_pidfd_getfd, SYS_pidfd_open, SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace, SYS_removexattr,
        SYS_request_key, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_semget, SYS_semop, SYS_setns, SYS_setxattr,
        SYS_shmat, SYS_shmget, SYS_tkill, SYS_truncate, SYS_unshare, SYS_userfaultfd, SYS_utime, SYS_utimensat,
        SYS_utimes};
    const char *path;
    start_rules();
    for (size_t i = 0; (path = option("read", i)); i++)
        allow_path(path, TO_READ | EXECUTE, true);
    for (size_t i = 0; (path = option("write", i)); i++)
        allow_path(path, TO_WRITE, true);
    start_filter();
    insist(SYS_tgkill, 0, ~0u, getpid(), EPERM);
    insist(SYS_socketpair, 2, ~(SOCK_CLOEXEC | SOCK_NONBLOCK), SOCK_STREAM, EACCES);
    if (!option("sockets", 0))
        decide(SYS_socket, EACCES);
    for (size_t i = 0; i < COUNT(refused); i++)
        decide(refused[i], EPERM);
    enforce(0);
    execv(*words, words);
    proxy_fail("check the `qemu` setting", "cannot run %s in a sandbox: %s", *words, strerror(errno));
}
