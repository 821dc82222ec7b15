/* The guest's byte streams to the host: port 1 carries REST, and each rank has one of the rest. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Called in the interrupt thread. No DATA means that the host closed its end. */
typedef void port_receiver(void *owner, const void *data, size_t size);

void ports_start(void);
/* False if there is no such port, or it is in use. */
bool port_open(unsigned number, port_receiver *receiver, void *owner);
/* Once this returns, the receiver is not called again. */
void port_close(unsigned number);
/* Waits a few seconds for the host to connect. */
bool port_await_host(unsigned number);
/* One caller at a time for each port. */
void port_write(unsigned number, const void *data, size_t size);
