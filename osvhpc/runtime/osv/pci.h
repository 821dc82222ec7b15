/* The PCI devices that OSv has no driver for. */
#pragma once

#include <stdint.h>

#define PCI_COMMAND 4
#define PCI_IO 1
#define PCI_BUS_MASTER 4
#define WINDOW_SLOT 30 /* vm/qemu.py puts these two here */
#define ACROSS_SLOT 31

uint32_t pci_read(unsigned slot, unsigned offset);
void pci_write(unsigned slot, unsigned offset, uint32_t value);
int pci_find(uint32_t id); /* its slot, or -1 */
void *pci_map_shared(unsigned slot, uint64_t size);
