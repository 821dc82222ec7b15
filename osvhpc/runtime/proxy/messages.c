/* Messages between a proxy and its agent: a length, then a tuple in version 2 of Python's marshal
 * format. That is a letter for each value's type, and a 32-bit value or length after it. */
#include <sys/socket.h>

#include "proxy.h"

#define HEAD 5 /* a value's letter and its number */

/* Python keeps each byte of a name that is not UTF-8 as a code point from U+DC80 to U+DCFF. */
static size_t restore_bytes(char *text, size_t size)
{
    unsigned char *from = (void *)text, *to = from, *end = from + size;
    while (from < end) {
        bool escaped = end - from >= 3 && from[0] == 0xed && (from[1] & 0xfe) == 0xb2;
        *to++ = escaped ? 0x80 | (from[1] & 1) << 6 | (from[2] & 0x3f) : *from;
        from += escaped ? 3 : 1;
    }
    *to = 0;
    return (char *)to - text;
}

static bool parse(const char *data, size_t size, struct message *message)
{
    int32_t number;
    if (size < HEAD || *data != '(')
        return false;
    for (size_t at = HEAD; at < size;) {
        char type = data[at];
        if (size - at < HEAD || (type != 'i' && type != 's' && type != 'u'))
            return false;
        memcpy(&number, data + at + 1, sizeof number);
        at += HEAD;
        struct item item = {.number = number};
        if (type != 'i') {
            if ((size_t)number > size - at)
                return false;
            item.text = memcpy(allocate(number + 1), data + at, number);
            item.size = type == 'u' ? restore_bytes(item.text, number) : (size_t)number;
            at += number;
        }
        message->items = resize(message->items, (message->count + 1) * sizeof item);
        message->items[message->count++] = item;
    }
    return message->count && message->items[0].text;
}

static bool receive_all(int socket, char *to, size_t size)
{
    for (ssize_t got; size; size -= GREATER(got, 0), to += GREATER(got, 0))
        if ((got = recv(socket, to, size, MSG_WAITALL)) <= 0 && !(got && errno == EINTR))
            return false;
    return true;
}

bool message_receive(int socket, struct message *message)
{
    uint32_t size;
    union {
        struct cmsghdr head;
        char room[CMSG_SPACE(sizeof message->fds)];
    } control;
    struct msghdr first = {.msg_iov = &(struct iovec){&size, sizeof size}, .msg_iovlen = 1,
                           .msg_control = &control, .msg_controllen = sizeof control};
    *message = (struct message){0};
    if (TEMP_FAILURE_RETRY(recvmsg(socket, &first, MSG_WAITALL | MSG_CMSG_CLOEXEC)) != sizeof size)
        return false;
    if (first.msg_controllen >= sizeof control.head) {
        message->fd_count = (control.head.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(message->fds, CMSG_DATA(&control.head), message->fd_count * sizeof(int));
    }
    char *data = resize(NULL, size);
    bool sound = receive_all(socket, data, size) && parse(data, size, message);
    free(data);
    return sound;
}

void message_free(struct message *message)
{
    for (size_t i = 0; i < message->count; i++)
        free(message->items[i].text);
    free(message->items);
}

static void add_head(struct buffer *message, char type, int32_t number)
{
    buffer_add(message, &type, 1);
    buffer_add(message, &number, sizeof number);
}

void message_start(struct buffer *message, const char *name, int further_items)
{
    *message = (struct buffer){0};
    buffer_add(message, &(uint32_t){0}, sizeof(uint32_t));
    add_head(message, '(', 1 + further_items);
    add_head(message, 'u', strlen(name));
    buffer_add(message, name, strlen(name));
}

void message_add_number(struct buffer *message, int32_t number)
{
    add_head(message, 'i', number);
}

void message_add_bytes(struct buffer *message, const void *data, size_t size)
{
    add_head(message, 's', size);
    buffer_add(message, data, size);
}

/* If the agent is gone, the next message from it says so. */
void message_send(int socket, struct buffer *message)
{
    memcpy(message->data, &(uint32_t){message->size - sizeof(uint32_t)}, sizeof(uint32_t));
    ssize_t sent = 0;
    for (size_t done = 0; done < message->size && sent >= 0; done += sent)
        sent = TEMP_FAILURE_RETRY(send(socket, message->data + done, message->size - done, MSG_NOSIGNAL));
    buffer_free(message);
}
