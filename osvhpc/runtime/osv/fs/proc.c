/* The host's /proc would describe the rank proxy, and OSv's the whole guest. These files describe
 * the rank, as Linux's would. */
#include <dirent.h>
#include <stdio.h>

#include "fs/local/local.h"
#include "mm/mm.h"

static void list_regions(struct rank *rank, struct buffer *out)
{
    for (struct region *region = rank->regions; region < rank->regions + rank->region_count; region++)
        buffer_print(out, "%012lx-%012lx %c%c%c%c %08lx 00:00 0 %s\n", region->start, region->end,
                     region->protection & PROT_READ ? 'r' : '-',
                     region->protection & PROT_WRITE ? 'w' : '-',
                     region->protection & PROT_EXEC ? 'x' : '-', region->shared ? 's' : 'p',
                     region->anonymous ? 0 : region->offset, region->name ?: "");
}

static void join(struct buffer *out, char **list)
{
    for (; *list; list++)
        buffer_add(out, *list, strlen(*list) + 1);
}

static void describe_status(struct rank *rank, struct buffer *out)
{
    unsigned threads = 0;
    uint64_t size = region_total(rank) / 1024;
    for (struct task *task = rank->tasks; task; task = task->next)
        threads++;
    buffer_print(out, "Name:\t%s\nState:\tR (running)\nTgid:\t%d\nPid:\t%d\nTracerPid:\t0\n",
                 rank->tasks->name, rank->pid, rank->pid);
    buffer_print(out, "VmPeak:\t%lu kB\nVmSize:\t%lu kB\nVmHWM:\t%lu kB\nVmRSS:\t%lu kB\n",
                 size, size, space_most_resident(rank) / 1024, space_resident(rank) / 1024);
    buffer_print(out, "Threads:\t%u\nCpus_allowed:\t%lx\nMems_allowed:\t1\n", threads, rank->affinity);
}

bool proc_is_descriptors(struct rank *rank, const char *path)
{
    const char *rest = after(path_under_proc(rank, path) ?: "", "fd") ?: after(path, "/dev/fd");
    return rest && !rest[strspn(rest, "/")];
}

long proc_list_descriptors(struct task *task, struct file *folder, uint64_t to, size_t size)
{
    struct { uint64_t inode, next; uint16_t size; uint8_t type; char name[13]; } entry;
    size_t done = 0;
    for (off_t *fd = &folder->image_offset; *fd < task->rank->descriptor_count; ++*fd) {
        if (!file_peek(task->rank, *fd))
            continue;
        if (size - done < sizeof entry)
            return done ? (long)done : -EINVAL;
        entry = (typeof(entry)){*fd + 1, *fd + 1, sizeof entry, DT_LNK, ""};
        snprintf(entry.name, sizeof entry.name, "%d", (int)*fd);
        if (copy_out(task, to + done, &entry, sizeof entry))
            return -EFAULT;
        done += sizeof entry;
    }
    return done;
}

bool proc_content(struct rank *rank, const char *path, struct buffer *out)
{
    const char *name = path_under_proc(rank, path) ?: "";
    if (!strcmp(name, "maps"))
        list_regions(rank, out);
    else if (!strcmp(name, "cmdline"))
        join(out, rank->argv);
    else if (!strcmp(name, "environ"))
        join(out, rank->envp);
    else if (!strcmp(name, "comm"))
        buffer_print(out, "%s\n", rank->tasks->name);
    else if (!strcmp(name, "status"))
        describe_status(rank, out);
    else if (!strcmp(name, "statm"))
        buffer_print(out, "%lu %lu 0 0 0 0 0\n", region_total(rank) / PAGE, space_resident(rank) / PAGE);
    else if (!strcmp(path, "/proc/meminfo"))
        buffer_print(out, "MemTotal: %lu kB\nMemFree: %lu kB\nMemAvailable: %lu kB\n"
                          "Buffers: 0 kB\nCached: 0 kB\nSwapTotal: 0 kB\nSwapFree: 0 kB\n",
                     memory_total() / 1024, memory_free() / 1024, memory_free() / 1024);
    else /* OSv has no IPv6, so with the guest's interfaces that list is empty */
        return rank->view && rank->view->networked && !strcmp(path, "/proc/net/if_inet6");
    return true;
}
