/* Takes the agent's orders, and ends when the agent does.
 *
 *     switch AGENT COUNTERS DEVICE LEAST [CPU...]
 *
 * AGENT and COUNTERS are descriptors. DEVICE is empty for TCP trunks, or names a verbs device. With
 * CPUs, a thread polls on at least LEAST of them. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "switch.h"

enum { AGENT = 1, COUNTERS, DEVICE, LEAST, CPUS };

struct counters *counters;
static int agent;

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vdprintf(STDERR_FILENO, format, arguments);
    _exit(1);
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        die("out of memory");
    return memory;
}

/* It never waits, since the agent may itself be waiting for the switch. */
bool tell_agent(enum event kind, uint32_t value)
{
    return send(agent, &(struct message){kind, {value}}, sizeof(struct message), MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

static void drop_guest(uint32_t number)
{
    struct guest *guest = route_drop_guest(number);
    if (!guest)
        return;
    for (struct port *port = ports, *next; port; port = next) {
        next = port->next;
        if (port->guest == guest)
            port_destroy(port);
    }
    free(guest);
    guest_count--;
}

static void add_guest(const uint32_t *value, const int *fds)
{
    if (value[1] >= MOST_COUNTERS || value[3] > MOST_QUEUES)
        die("too many guests, or too many queues");
    drop_guest(value[0]);
    struct guest *guest = allocate(sizeof *guest);
    *guest = (struct guest){.number = value[0], .traffic = &counters->guests[value[1]]};
    guest->adapter = socket_port(fds[0], guest);
    if (value[3])
        queues_attach(guest, fds[1], fds[2], value[2], value[3]);
    route_add_guest(guest);
    guest_count++;
}

static struct port *find_trunk(uint32_t id)
{
    struct port *port = ports;
    while (port && (port->guest || port->trunk != id))
        port = port->next;
    return port;
}

static void obey(const struct message *order, const int *fds)
{
    const uint32_t *value = order->value;
    struct port *trunk;
    switch (order->kind) {
    case ADD_GUEST:
        add_guest(value, fds);
        break;
    case DROP_GUEST:
        drop_guest(value[0]);
        break;
    case ADD_TRUNK:
        trunk = trunks_for_all ? verbs_port(fds[0]) : socket_port(fds[0], NULL);
        trunk->trunk = value[0];
        trunk->node = value[1];
        break;
    case DROP_TRUNK:
        if ((trunk = find_trunk(value[0]))) {
            route_drop_trunk(trunk);
            port_destroy(trunk);
        }
        break;
    case SET_ROUTE:
        route_set(value[0], find_trunk(value[1]));
    }
}

static bool take_order(void)
{
    struct message order;
    int fds[3] = {-1, -1, -1};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fds)];
    struct msghdr message = {.msg_iov = &(struct iovec){&order, sizeof order}, .msg_iovlen = 1,
                             .msg_control = control, .msg_controllen = CMSG_LEN(sizeof fds)};
    ssize_t got = recvmsg(agent, &message, 0);
    if (got != sizeof order)
        return got < 0 && errno == EINTR;
    if (message.msg_flags & MSG_CTRUNC)
        die("it has too many open files");
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (rights)
        memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    pthread_rwlock_wrlock(&topology);
    obey(&order, fds);
    pthread_rwlock_unlock(&topology);
    return true;
}

static void raise_limit(int resource)
{
    struct rlimit limit;
    if (!getrlimit(resource, &limit))
        setrlimit(resource, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

int main(int count, char **arguments)
{
    if (count < CPUS)
        die("too few arguments");
    prctl(PR_SET_NAME, "osvhpc-switch");
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    agent = atoi(arguments[AGENT]);
    counters = mmap(NULL, sizeof *counters, PROT_READ | PROT_WRITE, MAP_SHARED, atoi(arguments[COUNTERS]), 0);
    if (counters == MAP_FAILED || (epoll_fd = epoll_create1(0)) < 0)
        die("cannot start: %s", strerror(errno));
    if ((trunks_for_all = *arguments[DEVICE]))
        verbs_start(arguments[DEVICE]);
    int cpus[count];
    for (int i = CPUS; i < count; i++)
        cpus[i - CPUS] = atoi(arguments[i]);
    pollers_start(atoi(arguments[LEAST]), count - CPUS, cpus);
    tell_agent(STARTED, 0);
    while (take_order())
        continue;
    _exit(0);
}
