/* On Linux a driver knows the size of its ioctl's argument. The runtime must copy the argument to
 * the host, so it can forward only the ioctls whose sizes are listed here. */
#include <net/if.h>
#include <sys/ioctl.h>

#include "fs/local/local.h"
#include "mm/mm.h"

#define TERMIOS_SIZE 36 /* the kernel's struct, not glibc's */
#define TERMIOS2_SIZE 44
#define TCGETS2_CODE 0x802c542a
#define TCSETS2_CODE 0x402c542b
#define ETHTOOL_CODE 0x8946
#define INTERFACE sizeof(struct ifreq), sizeof(struct ifreq)

static const struct {
    unsigned code, input, output;
} forwarded[] = {
    {TCGETS, 0, TERMIOS_SIZE}, {TCSETS, TERMIOS_SIZE, 0}, {TCSETSW, TERMIOS_SIZE, 0},
    {TCSETSF, TERMIOS_SIZE, 0}, {TCGETS2_CODE, 0, TERMIOS2_SIZE}, {TCSETS2_CODE, TERMIOS2_SIZE, 0},
    {TCSETS2_CODE + 1, TERMIOS2_SIZE, 0}, {TCSETS2_CODE + 2, TERMIOS2_SIZE, 0},
    {TCFLSH, 0, 0}, {TCSBRK, 0, 0}, {TIOCGWINSZ, 0, 8}, {TIOCSWINSZ, 8, 0}, {TIOCGPGRP, 0, 4},
    {TIOCGPTN, 0, 4}, {TIOCSPTLCK, 4, 0}, {FIONREAD, 0, 4}, {TIOCOUTQ, 0, 4},
    {SIOCGIFNAME, INTERFACE}, {SIOCGIFFLAGS, INTERFACE}, {SIOCGIFADDR, INTERFACE},
    {SIOCGIFBRDADDR, INTERFACE}, {SIOCGIFNETMASK, INTERFACE}, {SIOCGIFMTU, INTERFACE},
    {SIOCGIFHWADDR, INTERFACE}, {SIOCGIFINDEX, INTERFACE}, {SIOCGIFTXQLEN, INTERFACE},
};

static long list_interfaces(struct task *task, struct file *file, uint64_t address)
{
    struct ifconf list;
    if (copy_in(task, &list, address, sizeof list))
        return -EFAULT;
    uint32_t size = list.ifc_buf ? LESSER((unsigned)list.ifc_len, WIRE_MAX_DATA) : 0;
    long result = host_call(task, &(struct host_call){
        .number = CALL_INTERFACES, .trimmed = 2,
        .arg = {VALUE(file->host), {.output = list.ifc_buf, .output_size = size, .in_rank = true},
                VALUE(size)}});
    list.ifc_len = result;
    return result < 0 ? result : copy_out(task, address, &list, sizeof list);
}

long syscall_ioctl(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    unsigned code = arg[1];
    if (!file)
        return -EBADF;
    if (code == FIONBIO || code == FIOCLEX || code == FIONCLEX)
        return descriptor_control(task, file, arg);
    if (file->kind != FILE_HOST)
        return -ENOTTY;
    if (task->rank->view && task->rank->view->networked && interfaces_answer(code))
        return interfaces_ioctl(task, code, arg[2]);
    if (code == SIOCGIFCONF)
        return list_interfaces(task, file, arg[2]);
    if (code == TIOCGPTPEER) /* glibc then opens the terminal by its name */
        return -ENOTTY;
    if (code == ETHTOOL_CODE) /* Open MPI asks for a link's speed, and does without */
        return -EOPNOTSUPP;
    for (size_t i = 0; i < COUNT(forwarded); i++) {
        if (forwarded[i].code != code)
            continue;
        if (!rank_owns(task->rank, arg[2], forwarded[i].input, PROT_READ))
            return -EFAULT;
        return HOST(task, SYS_ioctl, VALUE(file->host), VALUE(code),
                    {arg[2], (void *)arg[2], (void *)arg[2], forwarded[i].input, forwarded[i].output, true});
    }
    /* On files the rest are hints that a file system may lack; on devices they are the point. */
    return file_can_wait(file) ? rank_refuse(task->rank, "ioctl %#x", code) : -ENOTTY;
}
