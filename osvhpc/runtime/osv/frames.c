/* OSv refuses an MTU above 1,500, although its driver and TCP handle larger frames. Where the
 * network computes no checksums and splits no packets, each frame is a trip through the host. */
#include <net/if.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "kernel.h"
#include "local.h"

#define MARK 1499        /* an MTU that OSv takes, by which its place is found */
#define INTERFACE_WORDS 64
#define FRAMES_IN_FLIGHT 8

void frames_resize(const char *name, const char *address, const char *mask, unsigned long mtu)
{
    struct ifreq request = {.ifr_mtu = MARK};
    unsigned long *word = osv_find_interface(name), *end = word + INTERFACE_WORDS;
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    strncpy(request.ifr_name, name, IFNAMSIZ - 1);
    if (!word || ioctl(fd, SIOCSIFMTU, &request))
        die("cannot set the MTU of %s", name);
    while (word < end && *word != MARK)
        word++;
    if (word < end)
        *word = mtu;
    /* A route keeps the MTU that it was made with, so it is made anew. SIOCSIFADDR would do that,
     * but loses the ARP entry by which the guest reaches its own address. */
    if (osv_start_interface(OSV_STRING(name), OSV_STRING(address), OSV_STRING(mask)))
        die("cannot renew the route of %s", name);
    close(fd);
    osv_send_space = GREATER(osv_send_space, FRAMES_IN_FLIGHT * mtu);
    osv_receive_space = GREATER(osv_receive_space, FRAMES_IN_FLIGHT * mtu);
}
