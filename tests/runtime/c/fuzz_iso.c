/* The input is the guest's second disk from sector 16 on, where ISO 9660 starts. */
#include "fuzz.h"

#define SYSTEM_AREA (16 * 2048)
#define DISK 1000

static const char *disk;
static size_t disk_size;

int __wrap_open(const char *path, int flags)
{
    return flags == O_RDONLY && !strcmp(path, "/dev/vblk1") ? DISK : -1;
}

ssize_t __wrap_pread(int fd, void *to, size_t size, off_t offset)
{
    CHECK(fd == DISK && offset >= 0);
    if (offset < SYSTEM_AREA)
        return memset(to, 0, size), size;
    size_t at = LESSER((size_t)offset - SYSTEM_AREA, disk_size), part = LESSER(size, disk_size - at);
    memcpy(to, disk + at, part);
    return part;
}

int __wrap_close(int fd)
{
    return fd == DISK ? 0 : syscall(SYS_close, fd);
}

static void read_disk(const void *unused, struct buffer *description)
{
    struct buffer user_data = {0}, meta_data = {0};
    (void)unused;
    if (!seed_read(&user_data, &meta_data)) {
        buffer_print(description, "no seed");
        return;
    }
    buffer_add(description, user_data.data, user_data.size);
    buffer_print(description, "|");
    buffer_add(description, meta_data.data, meta_data.size);
}

void parse(const char *data, size_t size, struct buffer *description)
{
    disk = data;
    disk_size = size;
    run_untidy(read_disk, NULL, description);
}
