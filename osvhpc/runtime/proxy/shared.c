/* Memory that the guest has too. The guest can change it at any moment, so the proxy copies what
 * it must check, and hands the rest to the kernel as data. */
#include <sys/mman.h>

#include "proxy.h"

static char *memory;

void shared_map(int fd)
{
    struct stat status;
    void *mapped = fstat(fd, &status) || status.st_size < BOUNCE_BUFFER_SIZE
                       ? MAP_FAILED : mmap(NULL, BOUNCE_BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        proxy_fail("raise `ulimit -v`", "the proxy cannot map the guest's shared memory: %s", strerror(errno));
    memory = mapped;
    close(fd);
}

void *shared_at(uint64_t place, uint64_t size)
{
    return memory && place <= BOUNCE_BUFFER_SIZE && size <= BOUNCE_BUFFER_SIZE - place ? memory + place : NULL;
}

long shared_transfer(struct call *call)
{
    uint64_t size = call->arg[2], data = (uint64_t)shared_at(call->arg[1], size);
    int64_t offset = call->arg[3];
    bool reads = call->wire.number == CALL_READ_BOUNCE;
    if (!data)
        return -EINVAL;
    return SYSCALL(offset < 0 ? (reads ? SYS_read : SYS_write) : reads ? SYS_pread64 : SYS_pwrite64,
                   call->arg[0], data, size, offset);
}
