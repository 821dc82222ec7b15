/* The host's /proc/PID/maps and smaps would show the proxy's memory. These show the process's. */
#include "fs/proc.h"
#include "mm/page_table.h"

#define NAME_COLUMN 73

/* Linux's struct procmap_query, which older headers lack. */
struct maps_query {
    uint64_t size, flags, address;
    uint64_t start, end, access, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name_address, build_id_address;
};

/* Its flags. The lowest three are those of mmap's protection. */
enum { SHARED = 8, ACCESS = 15, OR_NEXT = 16, OF_A_FILE = 32 };

static unsigned access_of(const struct region *region)
{
    return region_protection_asked(region) | (region->shared ? SHARED : 0);
}

static uint64_t offset_of(const struct region *region)
{
    return region->anonymous ? 0 : region->offset;
}

static struct region *end_of_list(struct rank *rank)
{
    return rank->regions + (rank->finished ? 0 : rank->region_count);
}

static void list_region(const struct region *region, struct buffer *out)
{
    size_t start = out->size;
    unsigned access = access_of(region);
    buffer_print(out, "%08lx-%08lx %c%c%c%c %08lx 00:00 0 ", region->start, region->end,
                 access & PROT_READ ? 'r' : '-', access & PROT_WRITE ? 'w' : '-', access & PROT_EXEC ? 'x' : '-',
                 access & SHARED ? 's' : 'p', offset_of(region));
    buffer_print(out, "%*s%s\n", region->name ? (int)(start + NAME_COLUMN - out->size) : 0, "", region->name ?: "");
}

static void list_size(const char *name, uint64_t bytes, struct buffer *out)
{
    buffer_print(out, "%-16s%8lu kB\n", name, bytes / 1024);
}

/* Nobody counts the processes that have a file's page, so there is no Pss, Shared or Private. */
static void list_use(struct residency use, uint64_t locked, struct buffer *out)
{
    list_size("Rss:", use.all, out);
    list_size("Anonymous:", use.anonymous, out);
    list_size("AnonHugePages:", use.huge, out);
    list_size("Swap:", 0, out);
    list_size("Locked:", locked, out);
}

void maps_list(struct rank *rank, bool with_use, struct buffer *out)
{
    for (struct region *region = rank->regions; region < end_of_list(rank); region++) {
        list_region(region, out);
        if (!with_use)
            continue;
        struct residency use = page_table_count(rank->page_table, region->start, region->end);
        list_size("Size:", region->end - region->start, out);
        list_size("KernelPageSize:", PAGE, out);
        list_size("MMUPageSize:", PAGE, out);
        list_use(use, region->locked ? use.all : 0, out);
    }
}

void maps_sum(struct rank *rank, struct buffer *out)
{
    struct region *end = end_of_list(rank);
    uint64_t locked = 0;
    if (end == rank->regions)
        return;
    for (struct region *region = rank->regions; region < end; region++)
        locked += region->locked ? page_table_count(rank->page_table, region->start, region->end).all : 0;
    list_region(&(struct region){.start = rank->regions->start, .end = end[-1].end, .name = "[rollup]"}, out);
    list_use(page_table_count(rank->page_table, 0, UINT64_MAX), locked, out);
}

/* Fills in the query, and gives a copy of the region's name, if it has one. */
static long find(struct rank *rank, struct maps_query *query, char **name)
{
    if (rank->finished)
        return -ESRCH;
    for (struct region *each = region_after(rank, query->address); each < end_of_list(rank); each++) {
        if (each->start > query->address && !(query->flags & OR_NEXT))
            break;
        if (query->flags & ACCESS & ~access_of(each) || (query->flags & OF_A_FILE && (!each->name || *each->name != '/')))
            continue;
        query->start = each->start;
        query->end = each->end;
        query->access = access_of(each);
        query->page_size = PAGE;
        query->offset = offset_of(each);
        query->inode = query->major = query->minor = 0;
        *name = each->name ? duplicate(each->name) : NULL;
        return 0;
    }
    return -ENOENT;
}

long maps_query(struct task *task, int pid, uint64_t address)
{
    struct maps_query query = {0};
    char *name = NULL;
    if (copy_in(task, &query.size, address, sizeof query.size))
        return -EFAULT;
    size_t size = LESSER(query.size, sizeof query);
    if (query.size > PAGE || size < offsetof(struct maps_query, start))
        return query.size > PAGE ? -E2BIG : -EINVAL;
    if (copy_in(task, &query, address, size))
        return -EFAULT;
    if (query.flags & ~(ACCESS | OR_NEXT | OF_A_FILE) || !query.name_size != !query.name_address ||
        !query.build_id_size != !query.build_id_address)
        return -EINVAL;
    if (query.build_id_size)
        return rank_refuse(task->rank, "PROCMAP_QUERY for a build id");
    struct rank *rank = rank_find(pid);
    if (!rank)
        return -ESRCH;
    rank_visit(task->rank, rank);
    long error = find(rank, &query, &name);
    rank_visit(rank, task->rank);
    rank_put(rank);
    size_t name_size = name && query.name_size ? strlen(name) + 1 : 0;
    error = error ?: name_size > query.name_size ? -ENAMETOOLONG : copy_out(task, query.name_address, name, name_size);
    free(name);
    query.name_size = name_size;
    return error ?: copy_out(task, address, &query, size);
}
