/* Routes that OSv's REST server lacks and a persistent guest needs: disks with the libraries of
 * later programs, and the date after a pause. */
#include <stdio.h>
#include <sys/mount.h>

#include "fs/file.h"
#include "routes.h"

static void add_disk(const struct request *request, struct response *response)
{
    uint64_t number;
    char device[32], folder[32];
    if (!http_number(request, "number", &number) || number > 99) {
        http_fail(response, 400, "give the disk's number");
        return;
    }
    snprintf(device, sizeof device, "/dev/vblk%u", (unsigned)number);
    snprintf(folder, sizeof folder, "/tmp/disk%u", (unsigned)number);
    if (mkdir(folder, 0755) || mount(device, folder, "rofs", 0, NULL))
        http_fail(response, 409, "that disk cannot be mounted");
    else
        image_add(duplicate(folder));
}

static void set_date(const struct request *request, struct response *response)
{
    uint64_t now;
    vdso_forget_rate();
    if (http_number(request, "nanoseconds", &now))
        clock_set_date(now);
    else
        http_fail(response, 400, "give the time since 1970 as nanoseconds");
}

const struct route persistent_routes[] = {
    {"GET", "/cpu", selftest_describe},
    {"POST", "/disks", add_disk},
    {"DELETE", "/window", bounce_shut},
    {"PUT", "/window", bounce_open},
    {"POST", "/known", stat_cache_receive},
    {"POST", "/os/date", set_date},
    {0},
};
