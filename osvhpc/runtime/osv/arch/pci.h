/* The PCI devices that OSv has no driver for. */
#pragma once

#include <stdint.h>

#define PCI_COMMAND 4
#define PCI_IO 1
#define PCI_BUS_MASTER 4

uint32_t pci_read(unsigned slot, unsigned offset);
void pci_write(unsigned slot, unsigned offset, uint32_t value);
int pci_find(uint32_t id); /* its slot, or -1 */
