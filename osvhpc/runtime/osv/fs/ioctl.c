/* OSv has none of the host's devices, so a rank's ioctls go to its proxy. ioctls.h lists those that can. */
#include "fs/local/local.h"
#include "ioctls.h"
#include "mm/mm.h"

#define ETHTOOL_CODE 0x8946
#define MAPS_QUERY_CODE 0xc0686611 /* PROCMAP_QUERY */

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
    if (!file || file->flags & O_PATH)
        return -EBADF;
    if (code == FIONBIO || code == FIOCLEX || code == FIONCLEX)
        return descriptor_control(task, file, arg);
    if (file->kind != FILE_HOST)
        return file->operations && file->operations->ioctl ? file->operations->ioctl(task, file, code, arg[2]) : -ENOTTY;
    if (code == MAPS_QUERY_CODE && file->maps_pid)
        return maps_query(task, file->maps_pid, arg[2]);
    if (task->rank->view && task->rank->view->networked && interfaces_answer(code))
        return interfaces_ioctl(task, code, arg[2]);
    if (code == SIOCGIFCONF)
        return list_interfaces(task, file, arg[2]);
    if (code == TIOCGPTPEER) /* glibc then opens the terminal by its name */
        return -ENOTTY;
    if (code == ETHTOOL_CODE) /* Open MPI asks for a link's speed, and does without */
        return -EOPNOTSUPP;
    const struct forwarded_ioctl *known = forwarded_ioctl(code);
    if (known)
        return HOST(task, SYS_ioctl, VALUE(file->host), VALUE(code),
                    {arg[2], (void *)arg[2], (void *)arg[2], known->input, known->output, true});
    /* On files the rest are hints that a file system may lack; on devices they are the point. */
    return file_can_wait(file) ? rank_refuse(task->rank, "ioctl %#x", code) : -ENOTTY;
}
