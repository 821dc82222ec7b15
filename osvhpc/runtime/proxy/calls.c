/* Checks a call against its signature, and makes it. No number of the guest's becomes a pointer:
 * a pointer is NULL or a buffer of the proxy's, which is as large as the kernel will take it to be. */
#include "proxy.h"
#include "syscall_table.h"

#define SECTOR 512
#define PAGE 4096

static const struct signature forwarded[] = {EACH_FORWARDED_CALL(SIGNATURE)};

const struct signature *signature_of(unsigned number)
{
    const struct own_call *own = own_call_find(number);
    if (own)
        return &own->signature;
    return number < COUNT(forwarded) && forwarded[number].traits ? &forwarded[number] : NULL;
}

size_t call_size(const struct wire_call *wire)
{
    size_t size = sizeof *wire;
    for (int i = 0; i < 6; i++) {
        if (wire->input[i] > WIRE_MAX_BUFFER || wire->output[i] > WIRE_MAX_BUFFER)
            return 0;
        size += wire->input[i];
    }
    return size;
}

/* A file that is open with O_DIRECT takes whole sectors, from a buffer that starts on a page. */
static size_t alignment(uint32_t size)
{
    return size && size % SECTOR == 0 ? PAGE : 16;
}

struct call *call_copy(const struct wire_call *wire, const char *input)
{
    size_t total = sizeof(struct call);
    for (int i = 0; i < 6; i++) {
        uint32_t size = GREATER(wire->input[i], wire->output[i]);
        total += alignment(size) + size + 1;
    }
    struct call *call = allocate(total + 16);
    char *room = (char *)(call + 1);
    call->wire = *wire;
    for (int i = 0; i < 6; i++) {
        if (!(call->size[i] = GREATER(wire->input[i], wire->output[i])))
            continue;
        room += -(uintptr_t)room % alignment(call->size[i]);
        call->buffer[i] = memcpy(room, input, wire->input[i]);
        input += wire->input[i];
        room += call->size[i] + 1;
    }
    return call;
}

/* How many bytes the kernel may touch through an argument. A string ends within its buffer. */
static uint64_t reach(const struct call *call, struct argument argument)
{
    uint32_t size = 0;
    switch (argument.kind) {
    case READS_SIZED:
    case FILLS:
        return call->wire.value[argument.size];
    case ADDRESS:
        if (call->size[argument.size] >= sizeof size)
            memcpy(&size, call->buffer[argument.size], sizeof size);
        return size;
    default:
        return argument.size;
    }
}

long call_check(struct call *call)
{
    const struct own_call *own = own_call_find(call->wire.number);
    const struct signature *signature = signature_of(call->wire.number);
    if (!signature)
        return -ENOSYS;
    call->signature = *signature;
    call->handler = own ? own->handler : NULL;
    long error = command_check(call);
    for (int i = 0; i < 6 && !error; i++) {
        struct argument argument = call->signature.arg[i];
        int fd = call->wire.value[i];
        if (argument.kind > DESCRIPTOR) {
            call->arg[i] = (uint64_t)call->buffer[i];
            error = call->buffer[i] && reach(call, argument) > call->size[i] ? -EINVAL : 0;
        } else if (call->buffer[i]) {
            error = -EINVAL;
        } else if (argument.kind == DESCRIPTOR) { /* the kernel knows when a bad one is an error */
            call->arg[i] = fd == AT_FDCWD || descriptor_is_guests(fd) ? fd : -1;
        } else {
            call->arg[i] = call->wire.value[i];
        }
    }
    return error;
}

static void give_two(const struct call *call)
{
    for (int i = 0; i < 6; i++)
        for (int end = 0; end < 2 && call->signature.arg[i].kind == WRITES; end++)
            descriptor_give(((int *)call->buffer[i])[end]);
}

long call_make(struct call *call)
{
    long result = call->handler ? call->handler(call) : host_syscall(call->wire.number, call->arg);
    if (result >= 0 && call->signature.traits & OPENS) {
        if (call->wire.flags & CALL_OPENS)
            SYSCALL(SYS_fstat, result, (uint64_t)&call->opened);
        descriptor_give(result);
    }
    if (result >= 0 && call->signature.traits & OPENS_TWO)
        give_two(call);
    return result;
}
