/* OSv refuses an MTU above 1,500, although its driver and TCP handle larger frames. Where the
 * network computes no checksums and splits no packets, each frame is a trip through the host. */
#include <net/if.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "compat/osv_symbols.h"
#include "fs/local/local.h"

#define MARK 1499 /* an MTU that OSv accepts, and that is then searched for in its struct ifnet */
#define INTERFACE_WORDS 64
#define FRAMES_IN_FLIGHT 8

static unsigned long *find_mtu(int fd, const char *name)
{
    struct ifreq request = {.ifr_mtu = MARK};
    unsigned long *word = osv_find_interface(name), *end = word + INTERFACE_WORDS;
    strncpy(request.ifr_name, name, IFNAMSIZ - 1);
    if (!word || ioctl(fd, SIOCSIFMTU, &request))
        die("cannot set the MTU of %s", name);
    while (word < end && *word != MARK)
        word++;
    request.ifr_mtu--;
    require_of_osv(word < end && !ioctl(fd, SIOCSIFMTU, &request) && *word == MARK - 1,
                   "its struct ifnet differs");
    return word;
}

void mtu_set(const char *name, const char *address, const char *mask, unsigned long mtu)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    *find_mtu(fd, name) = mtu;
    /* A route keeps the MTU that it was made with, so it is made anew. SIOCSIFADDR would do that,
     * but loses the ARP entry by which the guest reaches its own address. */
    if (osv_start_interface(OSV_STRING(name), OSV_STRING(address), OSV_STRING(mask)))
        die("cannot renew the route of %s", name);
    close(fd);
    osv_send_space = GREATER(osv_send_space, FRAMES_IN_FLIGHT * mtu);
    osv_receive_space = GREATER(osv_receive_space, FRAMES_IN_FLIGHT * mtu);
}
