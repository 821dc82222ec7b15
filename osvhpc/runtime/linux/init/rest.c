/* The routes that only a Linux guest has: set-up, the date, pausing calls to the host for a save, and
 * the commands that run before and after the ranks. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#include "guest.h"

#define MOST_OUTPUT (64 * 1024)

static void set_date(const struct request *request, struct response *response)
{
    uint64_t now;
    if (!http_number(request, "nanoseconds", &now) ||
        clock_settime(CLOCK_REALTIME, &(struct timespec){now / 1000000000, now % 1000000000}))
        http_fail(response, 400, "give the time since 1970 as nanoseconds");
}

static struct command {
    struct command *next;
    pid_t process;
    int output, status;
} *commands;

static void start_command(const struct request *request, struct response *response)
{
    if (!http_parameter(request, "arg")) {
        http_fail(response, 400, "give the command's words as arg");
        return;
    }
    int input = open("/dev/null", O_RDONLY | O_CLOEXEC), output = memfd_create("output", MFD_CLOEXEC);
    const struct stream_end ends[] = {{.host.number = 0, .fd = input},
                                      {.host.number = 1, .fd = output},
                                      {.host.number = 2, .fd = output}};
    MUST(fcntl(output, F_SETFL, O_APPEND));
    uint64_t uid = 0;
    http_number(request, "uid", &uid);
    shm_begin(uid, false);
    struct command *command = allocate(sizeof *command);
    *command = (struct command){commands, spawn(request, ends, COUNT(ends)), output, RUNNING};
    MUST(command->process);
    close(input);
    commands = command;
    buffer_print(&response->body, "%d", command->process);
}

/* Once the command has ended, this gives its status and the end of its output. */
static void get_command(const struct request *request, struct response *response)
{
    uint64_t process;
    struct command *command = parse_number(request->rest, &process) ? commands : NULL;
    while (command && (uint64_t)command->process != process)
        command = command->next;
    if (!command) {
        http_fail(response, 404, "no such command");
    } else if (command->status == RUNNING && !waitpid(process, &command->status, WNOHANG)) {
        buffer_print(&response->body, "{\"status\": null}");
    } else {
        char *text = allocate(MOST_OUTPUT + 1);
        off_t size = lseek(command->output, 0, SEEK_END);
        MUST(pread(command->output, text, MOST_OUTPUT, GREATER(size - MOST_OUTPUT, 0)));
        buffer_print(&response->body, "{\"status\": %d, \"output\": ", shell_status(command->status));
        json_string(&response->body, text);
        buffer_print(&response->body, "}");
        free(text);
    }
}

static void hold(const struct request *request, struct response *response)
{
    (void)request;
    buffer_print(&response->body, "%s", connections_hold() ? "true" : "false");
}

static void release(const struct request *request, struct response *response)
{
    (void)request, (void)response;
    connections_release();
}

/* The last request before the guest ends. A rank's children may still be running. */
static void save_files(const struct request *request, struct response *response)
{
    (void)request;
    unlinked_remove_all();
    if (is_builtin)
        sync();
    await_write_back();
    if (!shm_end(false))
        http_fail(response, 500, SHM_NOT_SAVED);
}

const struct route own_routes[] = {
    {"POST", "/setup", set_up},
    {"POST", "/os/date", set_date},
    {"DELETE", "/window", bounce_shut},
    {"PUT", "/window", bounce_open},
    {"POST", "/hold", hold},
    {"POST", "/release", release},
    {"DELETE", "/unlinked", save_files},
    {"POST", "/run", start_command},
    {"GET", "/run/*", get_command},
    {0},
};
