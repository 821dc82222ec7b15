/* OSv's ioctls for network interfaces are not Linux's. These describe the guest's interfaces as
 * Linux would. */
#include <net/if_arp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fs/local/local.h"
#include "mm/mm.h"

#define QUEUE_LENGTH 1000
#define IP(request) (((struct sockaddr_in *)&(request).ifr_addr)->sin_addr.s_addr)

static struct ifreq ask(int fd, unsigned code, struct ifreq request)
{
    memset(&request.ifr_ifru, 0, sizeof request.ifr_ifru);
    ioctl(fd, code, &request);
    return request;
}

/* A rank on a job network is not shown the others, which lead to no other guest. */
size_t interfaces_of(struct rank *rank, struct interface list[MOST_INTERFACES])
{
    struct ifreq found[MOST_INTERFACES - 1];
    struct ifconf all = {sizeof found, {.ifcu_req = found}};
    size_t count = 0;
    list[count++] = (struct interface){"lo", 1, IFF_UP | IFF_LOOPBACK | IFF_RUNNING, 16384,
                                       htonl(INADDR_LOOPBACK), htonl(IN_CLASSA_NET), {0}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    if (ioctl(fd, SIOCGIFCONF, &all))
        all.ifc_len = 0;
    for (struct ifreq *each = found; each < found + all.ifc_len / sizeof *found; each++) {
        uint32_t ip = ntohl(IP(*each));
        if (!ip || ip >> 24 == IN_LOOPBACKNET || (ip & rank->view->mask) != rank->view->subnet)
            continue;
        struct ifreq mask = ask(fd, SIOCGIFNETMASK, *each), mac = ask(fd, SIOCGIFHWADDR, *each);
        struct interface *interface = &list[count++];
        *interface = (struct interface){"", count, IFF_UP | IFF_BROADCAST | IFF_RUNNING | IFF_MULTICAST,
                                        ask(fd, SIOCGIFMTU, *each).ifr_mtu, IP(*each), IP(mask), {0}};
        memcpy(interface->name, each->ifr_name, IFNAMSIZ);
        memcpy(interface->mac, mac.ifr_hwaddr.sa_data, sizeof interface->mac);
    }
    close(fd);
    return count;
}

bool interfaces_answer(unsigned code)
{
    return code == SIOCGIFCONF || code == SIOCGIFNAME || code == SIOCGIFFLAGS || code == SIOCGIFADDR ||
           code == SIOCGIFBRDADDR || code == SIOCGIFNETMASK || code == SIOCGIFMTU ||
           code == SIOCGIFHWADDR || code == SIOCGIFINDEX || code == SIOCGIFTXQLEN;
}

static struct ifreq describe(const struct interface *interface, unsigned code)
{
    struct ifreq answer = {0};
    bool loopback = interface->flags & IFF_LOOPBACK;
    memcpy(answer.ifr_name, interface->name, IFNAMSIZ);
    if (code == SIOCGIFFLAGS) {
        answer.ifr_flags = interface->flags;
    } else if (code == SIOCGIFMTU || code == SIOCGIFTXQLEN) {
        answer.ifr_mtu = code == SIOCGIFMTU ? interface->mtu : QUEUE_LENGTH;
    } else if (code == SIOCGIFINDEX || code == SIOCGIFNAME) {
        answer.ifr_ifindex = interface->index;
    } else if (code == SIOCGIFHWADDR) {
        answer.ifr_hwaddr.sa_family = loopback ? ARPHRD_LOOPBACK : ARPHRD_ETHER;
        memcpy(answer.ifr_hwaddr.sa_data, interface->mac, sizeof interface->mac);
    } else {
        uint32_t broadcast = loopback ? 0 : interface->address | ~interface->mask;
        struct sockaddr_in address = {.sin_family = AF_INET};
        address.sin_addr.s_addr = code == SIOCGIFNETMASK ? interface->mask
                                  : code == SIOCGIFBRDADDR ? broadcast : interface->address;
        memcpy(&answer.ifr_addr, &address, sizeof address);
    }
    return answer;
}

long interfaces_ioctl(struct task *task, unsigned code, uint64_t address)
{
    struct interface list[MOST_INTERFACES];
    size_t count = interfaces_of(task->rank, list);
    struct ifreq request;
    struct ifconf all;
    if (code == SIOCGIFCONF) {
        if (copy_in(task, &all, address, sizeof all))
            return -EFAULT;
        count = all.ifc_buf ? LESSER(count, GREATER(all.ifc_len, 0) / sizeof request) : count;
        for (size_t i = 0; i < count && all.ifc_buf; i++) {
            request = describe(&list[i], SIOCGIFADDR);
            if (copy_out(task, (uint64_t)(all.ifc_req + i), &request, sizeof request))
                return -EFAULT;
        }
        all.ifc_len = count * sizeof request;
        return copy_out(task, address, &all, sizeof all);
    }
    if (copy_in(task, &request, address, sizeof request))
        return -EFAULT;
    for (size_t i = 0; i < count; i++) {
        if (code == SIOCGIFNAME ? request.ifr_ifindex == list[i].index
                                : !strncmp(request.ifr_name, list[i].name, IFNAMSIZ)) {
            request = describe(&list[i], code);
            return copy_out(task, address, &request, sizeof request);
        }
    }
    return -ENODEV;
}
