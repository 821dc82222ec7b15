/* The `rest` package: OSv's REST routes on TCP port 8000, open to all as OSv's own server is. */
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "init/boot_script.h"
#include "routes.h"

#define REST_TCP_PORT 8000

struct connection {
    struct stream stream;
    int fd;
};

/* Routes expect one request at a time, so a connection holds this unless it waits for its peer. */
static pthread_mutex_t request_lock = PTHREAD_MUTEX_INITIALIZER;

static ssize_t receive(struct stream *stream, void *to, size_t size)
{
    pthread_mutex_unlock(&request_lock);
    ssize_t got = recv(((struct connection *)stream)->fd, to, size, 0);
    pthread_mutex_lock(&request_lock);
    return got;
}

static bool transmit(struct stream *stream, const void *data, size_t size)
{
    pthread_mutex_unlock(&request_lock);
    ssize_t sent = send(((struct connection *)stream)->fd, data, size, MSG_NOSIGNAL);
    pthread_mutex_lock(&request_lock);
    return sent == (ssize_t)size;
}

static void *serve(void *fd)
{
    static const struct route *const routes[] = {own_routes, env_routes, file_routes, os_routes, NULL};
    pthread_mutex_lock(&request_lock);
    http_serve(&(struct connection){{receive, transmit}, (long)fd}.stream, routes, NULL);
    pthread_mutex_unlock(&request_lock);
    close((long)fd);
    return NULL;
}

static void *accept_connections(void *listener)
{
    for (long fd;;)
        if ((fd = accept((long)listener, NULL, NULL)) >= 0)
            start_thread(serve, (void *)fd, -1);
    return NULL;
}

void rest_server_start(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(REST_TCP_PORT)};
    long listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 16))
        die("cannot serve REST on port %d", REST_TCP_PORT);
    start_thread(accept_connections, (void *)listener, -1);
}
