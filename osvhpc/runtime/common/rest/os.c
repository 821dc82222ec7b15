/* /os: facts about the guest, and powering it off. */
#include <string.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

#include "routes.h"
#include "system.h"

static void get_fact(const struct request *request, struct response *response)
{
    const char *fact = request->rest;
    struct buffer *out = &response->body;
    struct sysinfo memory = {0};
    struct timespec now;
    struct tm date;
    char text[256] = "";
    sysinfo(&memory);
    if (!strcmp(fact, "name")) {
        json_string(out, system_name);
    } else if (!strcmp(fact, "vendor")) {
        json_string(out, system_vendor);
    } else if (!strcmp(fact, "version")) {
        json_string(out, system_version());
    } else if (!strcmp(fact, "cmdline")) {
        json_string(out, system_command_line());
    } else if (!strcmp(fact, "hostname")) {
        gethostname(text, sizeof text - 1);
        json_string(out, text);
    } else if (!strcmp(fact, "uptime")) {
        clock_gettime(CLOCK_MONOTONIC, &now);
        buffer_print(out, "%ld", now.tv_sec);
    } else if (!strcmp(fact, "date")) {
        clock_gettime(CLOCK_REALTIME, &now);
        strftime(text, sizeof text, "%a %b %d %H:%M:%S %Y", gmtime_r(&now.tv_sec, &date));
        json_string(out, text);
    } else if (!strcmp(fact, "memory/total")) {
        buffer_print(out, "%lu", memory.totalram * GREATER(memory.mem_unit, 1));
    } else if (!strcmp(fact, "memory/free")) {
        buffer_print(out, "%lu", memory.freeram * GREATER(memory.mem_unit, 1));
    } else {
        http_fail(response, 404, "no such route");
    }
}

static void set_hostname(const struct request *request, struct response *response)
{
    const char *name = http_parameter(request, "name");
    if (!name || sethostname(name, strlen(name)))
        http_fail(response, 400, "give a host name of at most 64 characters as name");
}

static void *power_off_soon(void *unused)
{
    usleep(50000); /* the reply leaves first */
    system_power_off();
    return unused;
}

static void power_off(const struct request *request, struct response *response)
{
    (void)request, (void)response;
    start_thread(power_off_soon, NULL, -1);
}

const struct route os_routes[] = {
    {"GET", "/os/*", get_fact},
    {"POST", "/os/hostname", set_hostname},
    {"POST", "/os/poweroff", power_off},
    {"POST", "/os/shutdown", power_off},
    {0},
};
