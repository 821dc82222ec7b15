/* OSv has no drivers for virtio-serial or ivshmem, so the runtime finds these devices itself. */
#include "pci.h"

#include <sys/io.h>

#include "kernel.h"
#include "memory.h"

#define IVSHMEM_ID 0x11101af4
#define MEMORY_BAR 0x18

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void select_register(unsigned slot, unsigned offset)
{
    pthread_mutex_lock(&lock);
    outl(0x80000000 | slot << 11 | offset, 0xcf8);
}

uint32_t pci_read(unsigned slot, unsigned offset)
{
    select_register(slot, offset);
    uint32_t value = inl(0xcfc);
    pthread_mutex_unlock(&lock);
    return value;
}

void pci_write(unsigned slot, unsigned offset, uint32_t value)
{
    select_register(slot, offset);
    outl(value, 0xcfc);
    pthread_mutex_unlock(&lock);
}

int pci_find(uint32_t id)
{
    for (int slot = 0; slot < 32; slot++)
        if (pci_read(slot, 0) == id)
            return slot;
    return -1;
}

void *pci_map_shared(unsigned slot, uint64_t size)
{
    if (pci_read(slot, 0) != IVSHMEM_ID)
        die("the guest has no ivshmem device in slot %u", slot);
    uint64_t start = (uint64_t)pci_read(slot, MEMORY_BAR + 4) << 32 | (pci_read(slot, MEMORY_BAR) & ~15U);
    void *at = (void *)(RANK_SPACE - ((32UL - slot) << 40));
    osv_map_physical(at, start, size, "ivshmem", HUGE_PAGE, 0);
    return at;
}
