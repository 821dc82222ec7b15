/* The edges of watched descriptors, for replies.c. All of these expect the proxy's lock. */
#pragma once

void edges_add(int fd, short events);
void edges_remove(int fd);
void edges_forget(void);
int edges_take(void);       /* a descriptor that has had an edge, or -1 */
int edges_descriptor(void); /* it is readable while there is one; or -1 */
