/* sendmsg and recvmsg, in the flat form that common/flat_message.h describes. */
#include "flat_message.h"
#include "proxy.h"

static long check_right(int *fd, void *state)
{
    (void)state;
    return descriptor_is_guests(*fd) ? 0 : -EBADF;
}

static long give_right(int *fd, void *state)
{
    (void)state;
    descriptor_give(*fd);
    return 0;
}

long ancillary_exchange(struct call *call)
{
    struct message_head *head = (struct message_head *)call->buffer[4];
    bool sends = call->wire.number == SYS_sendmsg;
    if (!head || head->address_size > sizeof head->address)
        return -EINVAL;
    if (sends && head->address_size && head->address.ss_family == AF_UNIX) /* only sendto resolves paths */
        return -EINVAL;
    struct iovec data = {call->buffer[1], call->arg[2]};
    struct msghdr message = {.msg_name = head->address_size ? &head->address : NULL, .msg_namelen = head->address_size,
                             .msg_iov = &data, .msg_iovlen = 1,
                             .msg_control = call->buffer[5], .msg_controllen = call->size[5]};
    long result = (sends ? each_right(call->buffer[5], call->size[5], check_right, NULL) : 0)
                      ?: SYSCALL(call->wire.number, call->arg[0], (uint64_t)&message, call->arg[3]);
    if (result >= 0 && !sends) {
        each_right(call->buffer[5], message.msg_controllen, give_right, NULL);
        head->address_size = message.msg_namelen;
        head->control_size = message.msg_controllen;
        head->flags = message.msg_flags;
    }
    return result;
}
