/* The built-in guest's init, and a service in a cloud image. It serves REST on its port. */
#include <stdio.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <termios.h>

#include "guest.h"
#include "system.h"

#define MOST_DESCRIPTORS 16384 /* a dozen for each of 500 ranks, and the unlinked files */

const char system_name[] = "Linux", system_vendor[] = "osvhpc";
bool is_builtin;
static int rest_port;

const char *system_version(void)
{
    static struct utsname names;
    MUST(uname(&names));
    return names.release;
}

const char *system_command_line(void)
{
    static struct buffer line;
    return line.data || buffer_read_file(&line, "/proc/cmdline") ? line.data : "";
}

void system_power_off(void)
{
    sync();
    reboot(RB_AUTOBOOT); /* ends QEMU, with or without ACPI */
}

static ssize_t read_rest(struct stream *stream, void *to, size_t size)
{
    (void)stream;
    return read(rest_port, to, size);
}

static bool write_rest(struct stream *stream, const void *data, size_t size)
{
    (void)stream;
    return write_all(rest_port, data, size);
}

/* Only the child returns. The parent reaps orphans, and ends the guest if the server fails. */
static void fork_server(void)
{
    pid_t server = fork();
    MUST(server);
    for (int status; server;) {
        if (wait(&status) != server)
            continue;
        if (WIFSIGNALED(status))
            dprintf(2, "osvhpc runtime: its server was killed: %s\n", strsignal(WTERMSIG(status)));
        tcdrain(2); /* the reason must reach the console before the guest ends */
        system_power_off();
    }
}

extern const char __executable_start[];

/* The offset is what addr2line takes. */
static void report_fault(int number, siginfo_t *info, void *context)
{
    uintptr_t instruction = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    dprintf(2, "osvhpc runtime: %s in its server, at offset %#lx, with address %p\n",
            strsignal(number), instruction - (uintptr_t)__executable_start, info->si_addr);
    raise(number);
}

static void report_faults(void)
{
    static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    struct sigaction action = {.sa_sigaction = report_fault, .sa_flags = SA_SIGINFO | SA_RESETHAND};
    for (size_t i = 0; i < COUNT(faults); i++)
        MUST(sigaction(faults[i], &action, NULL));
}

int main(void)
{
    static const struct route *const routes[] = {rank_routes, own_routes, env_routes, file_routes, os_routes,
                                                 debug_routes, NULL};
    is_builtin = getpid() == 1;
    if (is_builtin)
        boot_before_fork();
    tune("/proc/self/oom_score_adj", "-1000"); /* the runtime must live to report a lack of memory */
    fork_server();
    report_faults();
    signal(SIGPIPE, SIG_IGN);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){MOST_DESCRIPTORS, MOST_DESCRIPTORS}));
    if (is_builtin)
        boot_as_init();
    const char *secret = secret_read();
    if ((rest_port = port_open(REST_PORT)) < 0)
        die("the guest has no virtio-serial port; its kernel needs virtio_console");
    if (!is_builtin) /* the built-in guest does this when it mounts the host's files */
        intercept(FOR_9P);
    for (;;)
        if (port_await_host(rest_port))
            http_serve(&(struct stream){read_rest, write_rest}, routes, secret);
}
