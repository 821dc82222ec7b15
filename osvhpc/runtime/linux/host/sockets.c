/* A guest has its own loopback and its own Unix sockets, so a rank could not reach a server on its
 * node. When nothing in the guest listens at the address that a rank connects to, its rank proxy
 * connects there on the host, and the runtime relays the bytes. */
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "guest.h"

#define ACCEPT_MILLISECONDS 1000

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    socklen_t size;
};

static bool is_on_this_node(const struct address *address)
{
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    const uint8_t *v4 = (const uint8_t *)&address->v4.sin_addr;
    switch (address->any.sa_family) {
    case AF_UNIX:
        return address->size > sizeof(sa_family_t);
    case AF_INET:
        return address->v4.sin_port && (v4[0] == IN_LOOPBACKNET || !address->v4.sin_addr.s_addr);
    case AF_INET6:
        return address->v6.sin6_port &&
               (IN6_IS_ADDR_LOOPBACK(v6) || (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET));
    }
    return false;
}

static struct address address_of_descriptor(long fd)
{
    struct address address = {.local.sun_family = AF_UNIX, .size = sizeof address.local};
    snprintf(address.local.sun_path, sizeof address.local.sun_path, "/proc/self/fd/%ld", fd);
    return address;
}

/* Binding to the address would tell too, but could take it from a server that is just starting. */
static bool is_tcp_port_in(const char *path, unsigned wanted)
{
    char line[256];
    bool found = false;
    FILE *table = fopen(path, "re");
    if (!table)
        return false;
    /* Listening sockets come first. The heading leaves STATE as it is. */
    for (unsigned port = 0, state = TCP_LISTEN; !found && state == TCP_LISTEN && fgets(line, sizeof line, table);)
        found = sscanf(line, "%*s %*[^:]:%x %*s %x", &port, &state) == 2 && state == TCP_LISTEN && port == wanted;
    fclose(table);
    return found;
}

static bool is_abstract_name_bound(const struct address *address)
{
    struct buffer table = {0}, name = {0};
    buffer_add(&name, " ", 1);
    for (size_t i = 0; i < address->size - sizeof(sa_family_t); i++)
        buffer_print(&name, "%c", address->local.sun_path[i] ?: '@');
    buffer_add(&name, "\n", 1);
    bool found = buffer_read_file(&table, "/proc/net/unix") && strstr(table.data, name.data);
    buffer_free(&table);
    buffer_free(&name);
    return found;
}

static bool has_server_in_guest(const struct address *address)
{
    unsigned port = ntohs(address->v4.sin_port); /* IPv6 has it in the same place */
    return address->any.sa_family == AF_UNIX
               ? is_abstract_name_bound(address)
               : is_tcp_port_in("/proc/net/tcp", port) || is_tcp_port_in("/proc/net/tcp6", port);
}

/* For TCP it has the server's own address, so that getpeername gives that. */
static int listen_in_place_of(const struct address *server)
{
    static const struct address unnamed = {.local.sun_family = AF_UNIX, .size = sizeof(sa_family_t)};
    const struct address *address = server->any.sa_family == AF_UNIX ? &unnamed : server;
    int listener = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) &&
        !bind(listener, &address->any, address->size) && !listen(listener, 1))
        return listener;
    close(listener);
    return -1;
}

long host_connect(struct connection *connection, const struct sockaddr *address, socklen_t size)
{
    long host = HOST(connection, SYS_socket, NUMBER(address->sa_family), NUMBER(SOCK_STREAM));
    if (host < 0)
        return host;
    struct host_call *call = CALL(SYS_connect, NUMBER(host), INPUT(address, size), NUMBER(size));
    call->flags = CALL_BLOCKS;
    long error = host_call(connection, call);
    if (error)
        host_tell(connection, CALL(CALL_CLOSE, NUMBER(host)));
    else if (address->sa_family != AF_UNIX) /* the rank's own socket has already gathered small writes */
        host_tell(connection, CALL(SYS_setsockopt, NUMBER(host), NUMBER(IPPROTO_TCP), NUMBER(TCP_NODELAY),
                                   INPUT(&(int){1}, sizeof(int)), NUMBER(sizeof(int))));
    return error ?: host;
}

/* Gives the host's path of the socket file at ADDRESS, unless it is absent or bound in the guest. */
static bool find_socket_file(pid_t thread, const struct address *address, char path[PATH_MAX])
{
    char given[sizeof address->local.sun_path + 1] = "";
    memcpy(given, address->local.sun_path, sizeof given - 1);
    snprintf(path, PATH_MAX, "/proc/%d/%s/%s", thread, *given == '/' ? "root" : "cwd", given);
    int file = open(path, O_PATH | O_CLOEXEC);
    if (file < 0)
        return false;
    /* A datagram socket gets EPROTOTYPE from a stream server, which sees nothing of the attempt. */
    struct address by_descriptor = address_of_descriptor(file);
    int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool found = connect(probe, &by_descriptor.any, by_descriptor.size) && errno == ECONNREFUSED && path_of(file, path);
    close(probe);
    close(file);
    return found;
}

/* The whole path may be too long for a socket address. */
static long connect_to_file(struct connection *connection, const char *path)
{
    long file = HOST(connection, SYS_openat, NUMBER(AT_FDCWD), TEXT(path), NUMBER(O_PATH));
    if (file < 0)
        return file;
    struct address address = address_of_descriptor(file);
    long host = host_connect(connection, &address.any, address.size);
    host_tell(connection, CALL(CALL_CLOSE, NUMBER(file)));
    return host;
}

static int option(int fd, int name)
{
    int value = -1;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

/* A program may call connect again to learn how a non-blocking one has ended. */
static bool is_unconnected_stream(int fd, int family)
{
    struct address peer = {.size = sizeof peer.local};
    return option(fd, SO_TYPE) == SOCK_STREAM && option(fd, SO_DOMAIN) == family &&
           getpeername(fd, &peer.any, &peer.size);
}

/* Connects the rank's socket CLIENT to a new one of the runtime's, and relays that to HOST. */
static long join(struct relays *relays, int client, const struct address *server, int host)
{
    int listener = listen_in_place_of(server);
    struct address here = {.size = sizeof here.local};
    long result = getsockname(listener, &here.any, &here.size) ? -ECONNREFUSED
                  : connect(client, &here.any, here.size)      ? -errno
                                                               : 0;
    if (!result || result == -EINPROGRESS)
        poll(&(struct pollfd){listener, POLLIN, 0}, 1, ACCEPT_MILLISECONDS);
    int accepted = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    close(listener);
    if (accepted < 0) {
        host_tell(relays->connection, CALL(CALL_CLOSE, NUMBER(host)));
        return result;
    }
    setsockopt(accepted, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)); /* a Unix socket refuses */
    relay_socket(relays, accepted, host);
    return result;
}

long sockets_connect(const struct intercepted *call)
{
    struct address address = {.size = call->arguments[2]};
    char path[PATH_MAX];
    if (address.size > sizeof address.local ||
        caller_read(call, call->arguments[1], &address, address.size) != address.size || !is_on_this_node(&address))
        return LEFT_TO_KERNEL;
    bool is_file = address.any.sa_family == AF_UNIX && address.local.sun_path[0];
    if (is_file ? !find_socket_file(call->thread, &address, path) : has_server_in_guest(&address))
        return LEFT_TO_KERNEL;
    int client = caller_descriptor(call, call->arguments[0]);
    struct relays *relays = is_unconnected_stream(client, address.any.sa_family) ? rank_relays_of(call->thread) : NULL;
    long result = LEFT_TO_KERNEL;
    if (relays) {
        long host = is_file ? connect_to_file(relays->connection, path)
                            : host_connect(relays->connection, &address.any, address.size);
        if (host >= 0)
            result = join(relays, client, &address, host);
        else if (host == -EACCES)
            result = host;
        relays_release(relays);
    }
    close(client);
    return result;
}
