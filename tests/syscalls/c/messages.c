/* Messages on sockets: ancillary data, and several at a time. */
#include "case.h"

#include <sys/socket.h>

union control {
    struct cmsghdr item;
    char room[CMSG_SPACE(2 * sizeof(int))];
};

static long send_descriptors(int socket, int first, int second)
{
    union control control = {{CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.item), (int[]){first, second}, 2 * sizeof(int));
    return sendmsg(socket, &(struct msghdr){.msg_iov = &(struct iovec){"hello", 5}, .msg_iovlen = 1,
                                            .msg_control = &control, .msg_controllen = sizeof control}, 0);
}

CASE(descriptors_pass_through_a_socket)
{
    int ends[2], pipe_ends[2], got[2], program = open("/proc/self/exe", O_RDONLY);
    char text[4] = "";
    union control control;
    struct msghdr message = {.msg_iov = &(struct iovec){text, 3}, .msg_iovlen = 1, .msg_control = &control,
                             .msg_controllen = sizeof control};
    CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) && !pipe(pipe_ends) && read(program, text, 1) == 1);
    TRY(send_descriptors(ends[0], program, 999)), SHOW(send_descriptors(ends[0], program, pipe_ends[1]));
    close(pipe_ends[1]);
    SHOW(recvmsg(ends[1], &message, MSG_CMSG_CLOEXEC)), puts(text), SHOW(message.msg_flags), SHOW(message.msg_controllen);
    memcpy(got, CMSG_DATA(&control.item), sizeof got);
    SHOW(read(got[0], text, 3)), puts(text), SHOW(lseek(program, 0, SEEK_CUR)), SHOW(fcntl(got[0], F_GETFD));
    SHOW(write(got[1], "abc", 3)), close(got[1]), SHOW(read(pipe_ends[0], text, 3)), SHOW(read(pipe_ends[0], text, 3));
    send_descriptors(ends[0], program, program);
    message.msg_controllen = 0;
    SHOW(recvmsg(ends[1], &message, 0)), SHOW(message.msg_flags);
    close(got[0]), close(program), close(pipe_ends[0]), close(ends[0]), close(ends[1]);
}

CASE(several_messages_go_in_one_call)
{
    int ends[2];
    char texts[3][4] = {"one", "to"};
    struct iovec parts[3] = {{texts[0], 3}, {texts[1], 2}, {texts[2], 3}};
    struct mmsghdr list[3] = {0};
    for (int i = 0; i < 3; i++)
        list[i].msg_hdr = (struct msghdr){.msg_iov = &parts[i], .msg_iovlen = 1};
    socketpair(AF_UNIX, SOCK_DGRAM, 0, ends);
    SHOW(sendmmsg(ends[0], list, 2, 0)), SHOW(list[1].msg_len);
    memset(texts, 0, sizeof texts);
    TRY(recvmmsg(ends[1], list, 3, 0, &(struct timespec){0, -1}));
    SHOW(recvmmsg(ends[1], list, 3, MSG_WAITFORONE, NULL)), SHOW(list[0].msg_len), puts(texts[1]);
    TRY(recvmmsg(ends[1], list, 3, MSG_DONTWAIT, NULL)), TRY(sendmmsg(999, list, 1, 0)), TRY(sendmmsg(ends[0], NULL, 1, 0));
    close(ends[0]), close(ends[1]);
}
