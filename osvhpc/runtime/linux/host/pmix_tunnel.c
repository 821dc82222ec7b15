/* The launcher's PMIx server listens on the host's loopback. A rank reaches it through its
 * rank proxy, so MPI starts in a guest that has no network. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "guest.h"

struct tunnel {
    struct relays *relays;
    int listener;
    struct sockaddr_in server;
};

static void *serve(void *argument)
{
    struct tunnel *tunnel = argument;
    struct connection *connection = tunnel->relays->connection;
    for (int guest; (guest = accept4(tunnel->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(guest)) {
        long host = HOST(connection, SYS_socket, NUMBER(AF_INET), NUMBER(SOCK_STREAM));
        if (host < 0 || HOST(connection, SYS_connect, NUMBER(host), INPUT(&tunnel->server, sizeof tunnel->server),
                             NUMBER(sizeof tunnel->server)))
            continue;
        MUST(setsockopt(guest, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
        relay_to_host(tunnel->relays, fcntl(guest, F_DUPFD_CLOEXEC, 0), host);
        relay_to_guest(tunnel->relays, fcntl(guest, F_DUPFD_CLOEXEC, 0), host);
    }
    return NULL;
}

/* DESCRIPTION is three numbers: the address in the guest, the address on the host, the port. */
bool tunnel_open(struct relays *relays, const char *description)
{
    uint64_t field[3];
    if (!parse_numbers(description, field, COUNT(field)))
        return false;
    struct sockaddr_in here = {AF_INET, htons(field[2]), {htonl(field[0])}, {0}};
    struct tunnel *tunnel = allocate(sizeof *tunnel);
    *tunnel = (struct tunnel){relays, socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), here};
    tunnel->server.sin_addr.s_addr = htonl(field[1]);
    if (bind(tunnel->listener, (void *)&here, sizeof here) || listen(tunnel->listener, SOMAXCONN))
        return false;
    start_thread(serve, tunnel, -1);
    return true;
}
