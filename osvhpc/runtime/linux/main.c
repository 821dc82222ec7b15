/* The built-in guest's init, and a service in a cloud image. It serves REST on its port. */
#include <sys/io.h>
#include <sys/reboot.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "guest.h"
#include "system.h"

const char system_name[] = "Linux", system_vendor[] = "osvhpc";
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

/* The first process stays behind: it reaps orphans, and ends the guest if the server fails. */
static void fork_server(void)
{
    pid_t server = fork();
    MUST(server);
    while (server)
        if (wait(NULL) == server)
            system_power_off();
}

int main(void)
{
    static const struct route *const routes[] = {rank_routes, own_routes, env_routes,
                                                 file_routes, os_routes, unlinked_routes, NULL};
    bool is_init = getpid() == 1;
    fork_server();
    signal(SIGPIPE, SIG_IGN);
    if (is_init)
        boot_as_init();
    MUST(ioperm(FIRMWARE_SELECT, 2, 1));
    const char *secret = firmware_secret();
    MUST(ioperm(FIRMWARE_SELECT, 2, 0));
    if ((rest_port = port_open(REST_PORT)) < 0)
        die("the guest has no virtio-serial port; its kernel needs virtio_console");
    unlinked_start();
    for (;;)
        if (port_await_host(rest_port))
            http_serve(&(struct stream){read_rest, write_rest}, routes, secret);
}
