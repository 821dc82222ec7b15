/* What a process can learn of its memory, its CPU time and its machine. */
#include "case.h"

#include <math.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <sys/times.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#define PAGE 4096

/* A guest may have an older Linux than its host. A case then asks nothing of it, and prints the same. */
static bool linux_is_before(int major, int minor)
{
    struct utsname names;
    int its[2] = {0};
    uname(&names), sscanf(names.release, "%d.%d", &its[0], &its[1]);
    return its[0] < major || (its[0] == major && its[1] < minor);
}

static double first_number_in(const char *path)
{
    double number = -1;
    FILE *file = fopen(path, "r");
    if (fscanf(file, "%lf", &number) != 1)
        abort();
    fclose(file);
    return number;
}

/* Its neighbours keep it a mapping of its own. */
static char *map_apart(size_t size, int protection)
{
    char *all = mmap(NULL, size + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return mmap(all + PAGE, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

static void show_mapping(const char *start)
{
    FILE *file = fopen("/proc/self/smaps", "r");
    char line[512], access[5];
    bool is_inside = false;
    for (unsigned long from, to; fgets(line, sizeof line, file);) {
        if (sscanf(line, "%lx-%lx %4s", &from, &to, access) == 3 && (is_inside = from == (unsigned long)start))
            puts(access);
        else if (is_inside && (!strncmp(line, "Size:", 5) || !strncmp(line, "Rss:", 4) || !strncmp(line, "Locked:", 7)))
            fputs(line, stdout);
    }
    fclose(file);
}

CASE(a_mapping_is_shown_with_its_access_and_its_pages)
{
    char *pages = map_apart(4 * PAGE, PROT_WRITE);
    pages[0] = 1, show_mapping(pages);
    TRY(mlock(pages, 4 * PAGE)), show_mapping(pages);
    TRY(mprotect(pages, 4 * PAGE, PROT_READ | PROT_WRITE)), show_mapping(pages);
    munmap(pages - PAGE, 6 * PAGE);
}

CASE(mappings_are_limited_in_number)
{
    int status, most = first_number_in("/proc/sys/vm/max_map_count");
    bool is_usual = most == 65530; /* some hosts allow a million, which would take long */
    if (!fork()) {
        for (int count = 0; is_usual && count < most + 10; count++) /* unlike neighbours are not joined */
            if (mmap(NULL, PAGE, count % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
                _exit(errno != ENOMEM || count < most - 1000);
        _exit(is_usual);
    }
    wait(&status), CHECK(!status);
}

CASE(a_mapping_can_be_looked_up)
{
    struct query { uint64_t size, flags, address, start, end, access, others[7]; } query;
    enum { WRITABLE = 2, OR_NEXT = 16 };
    int maps = open("/proc/self/maps", O_RDONLY);
    uint64_t start = (uint64_t)map_apart(PAGE, PROT_WRITE);
    bool is_old = linux_is_before(6, 11);
#define ASK(...) (query = (struct query){sizeof query, __VA_ARGS__}, ioctl(maps, _IOWR('f', 17, query), &query) ? errno : 0)
    CHECK(is_old || (!ASK(.address = start + 1) && query.start == start && query.end == start + PAGE && query.access == WRITABLE));
    CHECK(is_old || ASK(.flags = WRITABLE, .address = start - 1) == ENOENT);
    CHECK(is_old || (!ASK(.flags = WRITABLE | OR_NEXT, .address = start - 1) && query.start == start));
    munmap((char *)start - PAGE, 3 * PAGE), close(maps);
}

CASE(a_pidfd_tells_of_its_process_and_later_of_its_status)
{
    struct info { uint64_t mask, cgroup; int pid, leader, parent, ids[8], status; } info = {.mask = 8};
    int child = fork();
    while (!child)
        pause();
    int fd = syscall(SYS_pidfd_open, child, 0), request = _IOWR(0xff, 11, info);
    bool is_old = linux_is_before(6, 15);
    CHECK(is_old || (!ioctl(fd, request, &info) && !(info.mask & 8) && info.pid == child && info.parent == getpid()));
    kill(child, SIGKILL), waitpid(child, NULL, 0), info.mask = 8;
    CHECK(is_old || (!ioctl(fd, request, &info) && info.mask & 8 && info.status == SIGKILL));
    close(fd);
}

CASE(time_in_calls_is_system_time)
{
    struct tms used, before;
    struct rusage usage;
    times(&before);
    int child = fork();
    if (!child) {
        for (volatile int turn = 0; times(&used), used.tms_utime < 2;)
            while (++turn % 100000)
                continue;
        while (times(&used), used.tms_stime < 2)
            continue;
        _exit(0);
    }
    wait4(child, NULL, 0, &usage), times(&used);
    CHECK(timerisset(&usage.ru_utime) && timerisset(&usage.ru_stime));
    CHECK(used.tms_cutime > before.tms_cutime && used.tms_cstime > before.tms_cstime);
}

CASE(sysinfo_agrees_with_proc)
{
    struct sysinfo info;
    double uptime = first_number_in("/proc/uptime"), load;
    do
        load = first_number_in("/proc/loadavg"), sysinfo(&info);
    while (load != first_number_in("/proc/loadavg"));
    CHECK(uptime <= info.uptime && info.uptime < first_number_in("/proc/uptime") + 1.1);
    CHECK(fabs(load - info.loads[0] / 65536.0) < 0.02);
}

CASE(a_malformed_date_is_found_out_first)
{
    TRY(syscall(SYS_settimeofday, &(struct timeval){-1, 0}, NULL)), TRY(syscall(SYS_settimeofday, &(struct timeval){0, -1}, NULL));
    TRY(clock_settime(CLOCK_REALTIME, &(struct timespec){-1, 0})), TRY(clock_settime(CLOCK_MONOTONIC, &(struct timespec){0}));
}
