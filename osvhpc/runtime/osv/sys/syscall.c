/* Every system call of a rank is served, reported absent, or ends the job by name, as its row in
 * abi/syscall.tbl says. */
#include "fs/file.h"
#include "syscall_table.h"

#define DECLARE(number, name, handler) syscall_handler handler;
#define ROW(number, name, handler) [number] = {#name, handler},

EACH_SYSTEM_CALL(DECLARE)

static const struct {
    const char *name;
    syscall_handler *handle;
} table[] = {EACH_SYSTEM_CALL(ROW)};

const char *syscall_name(uint64_t number)
{
    return number < COUNT(table) ? table[number].name : NULL;
}

long syscall_absent(struct task *task, const uint64_t *arg)
{
    (void)task, (void)arg;
    return -ENOSYS;
}

long syscall_denied(struct task *task, const uint64_t *arg)
{
    (void)task, (void)arg;
    return -EPERM;
}

long syscall_refused(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return rank_refuse(task->rank, "%s", syscall_name(task->syscall));
}

long syscall_forwarded(struct task *task, const uint64_t *arg)
{
    return forward(task, task->syscall, arg);
}

long syscall_serve(struct task *task, uint64_t number, const uint64_t *arg)
{
    if (!syscall_name(number))
        return -ENOSYS;
    task->syscall = number;
    return table[number].handle(task, arg);
}
