/* glibc and UCX list interfaces and routes by asking Linux over netlink. This answers for the guest's. */
#include "fs/local/local.h"

#include <linux/rtnetlink.h>
#include <net/if_arp.h>
#include <sys/socket.h>

static void add_attribute(struct buffer *out, int type, const void *data, size_t size)
{
    buffer_add(out, &(struct rtattr){RTA_LENGTH(size), type}, sizeof(struct rtattr));
    buffer_add(out, data, size);
    buffer_add(out, "\0\0\0", RTA_ALIGN(size) - size);
}

static void add_message(struct local_args *call, int type, struct buffer *body)
{
    const struct nlmsghdr *request = (void *)call->arg[1];
    struct nlmsghdr header = {NLMSG_LENGTH(body->size), type, type == NLMSG_ERROR ? 0 : NLM_F_MULTI,
                              request->nlmsg_seq, call->task->rank->pid};
    buffer_add(&call->file->replies, &header, sizeof header);
    buffer_add(&call->file->replies, body->data, body->size);
    buffer_free(body);
}

static void describe_link(const struct interface *interface, struct buffer *out)
{
    struct ifinfomsg link = {.ifi_type = interface->flags & IFF_LOOPBACK ? ARPHRD_LOOPBACK : ARPHRD_ETHER,
                             .ifi_index = interface->index, .ifi_flags = interface->flags};
    buffer_add(out, &link, sizeof link);
    add_attribute(out, IFLA_IFNAME, interface->name, strlen(interface->name) + 1);
    add_attribute(out, IFLA_MTU, &interface->mtu, sizeof interface->mtu);
    add_attribute(out, IFLA_ADDRESS, interface->mac, sizeof interface->mac);
}

static void describe_address(const struct interface *interface, struct buffer *out)
{
    bool loopback = interface->flags & IFF_LOOPBACK;
    struct ifaddrmsg address = {AF_INET, __builtin_popcount(interface->mask), IFA_F_PERMANENT,
                                loopback ? RT_SCOPE_HOST : RT_SCOPE_UNIVERSE, interface->index};
    buffer_add(out, &address, sizeof address);
    add_attribute(out, IFA_ADDRESS, &interface->address, 4);
    add_attribute(out, IFA_LOCAL, &interface->address, 4);
    if (!loopback)
        add_attribute(out, IFA_BROADCAST, &(uint32_t){interface->address | ~interface->mask}, 4);
    add_attribute(out, IFA_LABEL, interface->name, strlen(interface->name) + 1);
}

static void describe_route(const struct interface *interface, struct buffer *out)
{
    bool loopback = interface->flags & IFF_LOOPBACK;
    struct rtmsg route = {.rtm_family = AF_INET, .rtm_dst_len = __builtin_popcount(interface->mask),
                          .rtm_table = loopback ? RT_TABLE_LOCAL : RT_TABLE_MAIN,
                          .rtm_protocol = RTPROT_KERNEL, .rtm_type = loopback ? RTN_LOCAL : RTN_UNICAST,
                          .rtm_scope = loopback ? RT_SCOPE_HOST : RT_SCOPE_LINK};
    buffer_add(out, &route, sizeof route);
    add_attribute(out, RTA_DST, &(uint32_t){interface->address & interface->mask}, 4);
    add_attribute(out, RTA_PREFSRC, &interface->address, 4);
    add_attribute(out, RTA_OIF, &interface->index, sizeof interface->index);
}

static long take_request(struct local_args *call)
{
    const struct nlmsghdr *request = (void *)call->arg[1];
    struct interface list[MOST_INTERFACES];
    struct buffer body = {0};
    if (call->arg[2] < sizeof *request)
        return -EINVAL;
    bool links = request->nlmsg_type == RTM_GETLINK, routes = request->nlmsg_type == RTM_GETROUTE;
    if ((!links && !routes && request->nlmsg_type != RTM_GETADDR) || !(request->nlmsg_flags & NLM_F_DUMP)) {
        buffer_add(&body, &(struct nlmsgerr){-EOPNOTSUPP, *request}, sizeof(struct nlmsgerr));
        add_message(call, NLMSG_ERROR, &body);
        return call->arg[2];
    }
    int family = call->arg[2] > sizeof *request ? *(const uint8_t *)(request + 1) : AF_UNSPEC;
    size_t count = routes && family == AF_INET6 ? 0 : interfaces_of(call->task->rank, list);
    for (size_t i = 0; i < count; i++) {
        (links ? describe_link : routes ? describe_route : describe_address)(&list[i], &body);
        add_message(call, links ? RTM_NEWLINK : routes ? RTM_NEWROUTE : RTM_NEWADDR, &body);
    }
    buffer_add(&body, &(int){0}, sizeof(int));
    add_message(call, NLMSG_DONE, &body);
    return call->arg[2];
}

static long give_address(uint64_t to, socklen_t *size, uint32_t pid)
{
    struct sockaddr_nl address = {.nl_family = AF_NETLINK, .nl_pid = pid};
    if (!to || !size)
        return -EFAULT;
    memcpy((void *)to, &address, LESSER(*size, sizeof address));
    *size = sizeof address;
    return 0;
}

/* The end of a list comes in a datagram of its own, and UCX counts on that. */
static size_t first_datagram(const struct buffer *replies)
{
    size_t size = 0;
    while (size < replies->size) {
        const struct nlmsghdr *message = (const void *)(replies->data + size);
        if (size && message->nlmsg_type == NLMSG_DONE)
            break;
        size += message->nlmsg_len;
    }
    return size;
}

static long give_replies(struct local_args *call)
{
    struct buffer *replies = &call->file->replies;
    int flags = call->number == SYS_recvfrom ? call->arg[3] : 0;
    size_t whole = first_datagram(replies), size = LESSER(whole, call->arg[2]);
    if (!whole)
        return -EAGAIN;
    memcpy((void *)call->arg[1], replies->data, size);
    if (call->number == SYS_recvfrom)
        give_address(call->arg[4], (void *)call->arg[5], 0);
    if (!(flags & MSG_PEEK))
        memmove(replies->data, replies->data + whole, replies->size -= whole);
    return flags & MSG_TRUNC ? whole : size;
}

long netlink_serve(struct local_args *call)
{
    switch (call->number) {
    case SYS_sendto: case SYS_write:
        return take_request(call);
    case SYS_recvfrom: case SYS_read:
        return give_replies(call);
    case SYS_getsockname:
        return give_address(call->arg[1], (void *)call->arg[2], call->task->rank->pid);
    case SYS_bind: case SYS_setsockopt: case SYS_fcntl:
        return 0;
    default:
        return -EOPNOTSUPP;
    }
}
