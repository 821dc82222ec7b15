/* On Linux a driver knows the size of its ioctl's argument. That argument must be copied between
 * guest and host, so only the ioctls whose sizes are listed here can be forwarded. */
#pragma once

#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "util.h"

#define TERMIOS_SIZE 36 /* the kernel's struct, not glibc's */
#define TERMIO_SIZE 18
#define TERMIOS2_SIZE 44
#define TCGETS2_CODE 0x802c542a
#define TCSETS2_CODE 0x402c542b
#define INTERFACE sizeof(struct ifreq), sizeof(struct ifreq)

struct forwarded_ioctl {
    unsigned code, input, output; /* with neither size, the argument is a number */
};

static inline const struct forwarded_ioctl *forwarded_ioctl(unsigned code)
{
    static const struct forwarded_ioctl all[] = {
        {TCGETS, 0, TERMIOS_SIZE}, {TCSETS, TERMIOS_SIZE, 0}, {TCSETSW, TERMIOS_SIZE, 0},
        {TCSETSF, TERMIOS_SIZE, 0}, {TCGETS2_CODE, 0, TERMIOS2_SIZE}, {TCSETS2_CODE, TERMIOS2_SIZE, 0},
        {TCSETS2_CODE + 1, TERMIOS2_SIZE, 0}, {TCSETS2_CODE + 2, TERMIOS2_SIZE, 0},
        {TCGETA, 0, TERMIO_SIZE}, {TCSETA, TERMIO_SIZE, 0}, {TCSETAW, TERMIO_SIZE, 0}, {TCSETAF, TERMIO_SIZE, 0},
        {TCXONC, 0, 0}, {TCFLSH, 0, 0}, {TCSBRK, 0, 0}, {TIOCGWINSZ, 0, 8}, {TIOCSWINSZ, 8, 0}, {TIOCGPGRP, 0, 4},
        {TIOCGPTN, 0, 4}, {TIOCSPTLCK, 4, 0}, {FIONREAD, 0, 4}, {TIOCOUTQ, 0, 4}, {SIOCATMARK, 0, 4},
        {SIOCGIFNAME, INTERFACE}, {SIOCGIFFLAGS, INTERFACE}, {SIOCGIFADDR, INTERFACE},
        {SIOCGIFBRDADDR, INTERFACE}, {SIOCGIFNETMASK, INTERFACE}, {SIOCGIFMTU, INTERFACE},
        {SIOCGIFHWADDR, INTERFACE}, {SIOCGIFINDEX, INTERFACE}, {SIOCGIFTXQLEN, INTERFACE},
    };
    for (size_t i = 0; i < COUNT(all); i++)
        if (all[i].code == code)
            return &all[i];
    return NULL;
}
