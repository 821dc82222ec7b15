/* Reads a root file in place. It may have come from anywhere, so each offset in it is checked. */
#include <sys/mman.h>

#include "root.h"

struct header {
    char magic[8];
    uint32_t format, count;
    uint64_t table_at, record_at, size, stamp;
};

uint32_t entry_count;
int64_t root_stamp;
static int descriptor;
static const char *table; /* and the keys that follow it */
static uint64_t table_at, keys_end;

void root_file_open(const char *path)
{
    struct header header;
    struct stat status;
    const char *cure = "it must be on a file system that all the job's nodes see";
    descriptor = descriptor_set_aside(open(path, O_RDONLY | O_CLOEXEC));
    if (descriptor < 0 || fstat(descriptor, &status))
        proxy_fail(cure, "cannot open the root %s on %s: %s", path, host_name(), strerror(errno));
    if (pread(descriptor, &header, sizeof header, 0) != sizeof header || memcmp(header.magic, "osvhpcrt", 8) ||
        header.format != 1 || !header.count || header.table_at % 8 || header.record_at > (uint64_t)status.st_size ||
        header.table_at > header.record_at || header.count > (header.record_at - header.table_at) / sizeof(struct entry))
        proxy_fail("build or fetch it again", "the root %s is damaged", path);
    uint64_t skipped = header.table_at % sysconf(_SC_PAGESIZE), start = header.table_at - skipped;
    char *mapped = mmap(NULL, header.record_at - start, PROT_READ, MAP_SHARED, descriptor, start);
    if (mapped == MAP_FAILED)
        proxy_fail(cure, "cannot map the root %s: %s", path, strerror(errno));
    table = mapped + skipped;
    table_at = header.table_at;
    keys_end = header.record_at;
    entry_count = header.count;
    root_stamp = header.stamp;
}

const struct entry *entry_at(uint32_t number)
{
    return (const struct entry *)table + number;
}

static const char *key_of(uint32_t number, size_t *size)
{
    const struct entry copy = *(const volatile struct entry *)entry_at(number), *entry = &copy; /* the file may change */
    bool fits = entry->key_size < PATH_MAX && entry->key_at >= table_at && entry->key_at <= keys_end &&
                entry->key_size <= keys_end - entry->key_at;
    *size = fits ? entry->key_size : 0;
    return fits ? table + (entry->key_at - table_at) : "";
}

static int compare(uint32_t number, const char *wanted, size_t wanted_size)
{
    size_t size;
    const char *key = key_of(number, &size);
    return memcmp(key, wanted, LESSER(size, wanted_size)) ?: (size > wanted_size) - (size < wanted_size);
}

static uint32_t first_from(const char *key, size_t size)
{
    uint32_t low = 0, high = entry_count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (compare(middle, key, size) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

long entry_find(const char *path)
{
    char key[PATH_MAX];
    size_t size = stpcpy(key, path) - key;
    *(strrchr(key, '/') ?: key) = 0;
    uint32_t number = first_from(key, size);
    return number < entry_count && !compare(number, key, size) ? (long)number : -ENOENT;
}

void entry_path(uint32_t number, char path[PATH_MAX])
{
    size_t size;
    const char *key = key_of(number, &size);
    for (size_t i = 0; i < size; i++)
        path[i] = key[i] ?: '/';
    path[size] = 0;
}

uint32_t entry_first_child(const char *folder)
{
    return first_from(folder, strlen(folder) + 1);
}

const char *entry_name_in(const char *folder, uint32_t number, size_t *size)
{
    size_t start = strlen(folder) + 1;
    const char *key = number < entry_count ? key_of(number, size) : NULL;
    if (!key || *size <= start || *size - start > NAME_MAX || memcmp(key, folder, start))
        return NULL;
    *size -= start;
    return key + start;
}

long entry_read(const struct entry *entry, void *to, uint64_t size, uint64_t offset)
{
    if (entry->data_at > table_at || entry->size > table_at - entry->data_at)
        return -EIO;
    if (offset >= entry->size)
        return 0;
    long done = pread(descriptor, to, LESSER(size, entry->size - offset), entry->data_at + offset);
    return done < 0 ? -errno : done;
}
