/* /app: starts a program from the guest's disk as OSv's REST server does: under OSv's own loader and
 * libc, unless the image has the program's own. Its output goes to the console. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "init/boot_script.h"
#include "arch/cpu.h"
#include "compat/kernel.h"
#include "routes.h"

#define NAMESPACES 31 /* OSv aborts at the next */
#define FIRST_LINUX_ID (1L << 30) /* above the ids of OSv's threads */

static struct {
    long thread;
    bool finished;
    struct command *command;
} apps[NAMESPACES];
static unsigned app_count;

static bool start_native(char **words, long *thread)
{
    cpu_admit_native_programs();
    return native_program_start(words, thread);
}

static void start_app(const struct request *request, struct response *response)
{
    char **words = words_split(http_parameter(request, "command") ?: "");
    long thread;
    if (!words || !*words) {
        http_fail(response, 400, "give a program and its arguments as command");
    } else if (app_count == NAMESPACES) {
        http_fail(response, 409, "OSv starts at most 31 programs this way in one boot");
    } else if (access(words[0], R_OK) && !builtin_named(words[0])) {
        http_fail(response, 404, "the guest has no such program");
    } else if (access(words[0], R_OK) || command_is_for_linux(words[0])) {
        apps[app_count].command = command_start(words, false);
        apps[app_count].thread = FIRST_LINUX_ID + app_count;
        buffer_print(&response->body, "\"%ld\"", apps[app_count++].thread);
        return;
    } else if (!start_native(words, &thread)) {
        apps[app_count++].finished = true; /* it used up a namespace all the same */
        http_fail(response, 400, "OSv cannot load that program");
    } else {
        apps[app_count++].thread = thread;
        buffer_print(&response->body, "\"%ld\"", thread);
    }
    if (words)
        http_free_list(words);
}

static void app_finished(const struct request *request, struct response *response)
{
    uint64_t thread;
    bool finished = true;
    if (!http_number(request, "tid", &thread)) {
        http_fail(response, 400, "give a thread id as tid");
        return;
    }
    for (unsigned i = 0; i < app_count; i++)
        if (apps[i].thread == (long)thread)
            finished = apps[i].finished = apps[i].finished ||
                (apps[i].command ? command_finished(apps[i].command) : native_program_finished(thread));
    buffer_print(&response->body, "\"%d\"", finished);
}

const struct route own_routes[] = {
    {"PUT", "/app", start_app},
    {"GET", "/app/finished", app_finished},
    {0},
};
