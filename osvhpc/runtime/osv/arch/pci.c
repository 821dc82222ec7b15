/* OSv has no driver for virtio-serial, so the runtime finds that device itself. */
#include "arch/pci.h"

#include <pthread.h>
#include <sys/io.h>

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
