/* The launcher's PMIx server listens on the host's loopback. A rank reaches it through its
 * rank proxy, so MPI starts in a guest that has no network, whatever its kernel. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>

#include "guest.h"

struct tunnel {
    struct relays *relays;
    int listener;
    struct sockaddr_in server;
};

static void forward(struct tunnel *tunnel, int guest)
{
    long host = host_connect(tunnel->relays->connection, (void *)&tunnel->server, sizeof tunnel->server);
    if (host < 0) {
        close(guest);
        return;
    }
    MUST(setsockopt(guest, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    relay_socket(tunnel->relays, guest, host);
}

static void *serve(void *argument)
{
    struct tunnel *tunnel = argument;
    struct pollfd ready[] = {{tunnel->listener, POLLIN, 0}, {tunnel->relays->ending, POLLIN, 0}};
    for (int guest; poll(ready, COUNT(ready), -1) > 0 && !ready[1].revents;)
        if ((guest = accept4(tunnel->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0)
            forward(tunnel, guest);
    close(tunnel->listener);
    relays_release(tunnel->relays);
    free(tunnel);
    return NULL;
}

/* DESCRIPTION is three numbers: the address in the guest, the address on the host, the port. */
bool tunnel_open(struct relays *relays, const char *description)
{
    uint64_t field[3];
    if (!parse_numbers(description, field, COUNT(field)))
        return false;
    struct sockaddr_in here = {AF_INET, htons(field[2]), {htonl(field[0])}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (bind(listener, (void *)&here, sizeof here) || listen(listener, SOMAXCONN)) {
        close(listener);
        return false;
    }
    struct tunnel *tunnel = allocate(sizeof *tunnel);
    *tunnel = (struct tunnel){relays_hold(relays), listener, here};
    tunnel->server.sin_addr.s_addr = htonl(field[1]);
    start_thread(serve, tunnel, -1);
    return true;
}
