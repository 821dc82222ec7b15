/* The runtime leans on OSv's insides, which no interface promises. Each assumption is checked here,
 * by reading only, before anything rests on it. So an unknown kernel is refused, not corrupted. */
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "compat/osv_symbols.h"
#include "mm/mm.h"
#include "compat/osv_vfs.h"

#define RUNTIME_FOLDER "/osvhpc"
#define CR4_PCIDE (1UL << 17)
#define CR4_LA57 (1UL << 12)
#define UNTOUCHED 0xa5

void require_of_osv(bool holds, const char *otherwise)
{
    if (!holds)
        die("this OSv kernel is not one that osvhpc knows: %s", otherwise);
}

static void check_paging(void)
{
    uint64_t cr4;
    uint16_t segment;
    __asm__ volatile("mov %%cs, %0" : "=r"(segment));
    require_of_osv(!(segment & 3), "programs do not run in ring 0");
    __asm__ volatile("mov %%cr4, %0" : "=r"(cr4));
    require_of_osv(!(cr4 & (CR4_LA57 | CR4_PCIDE)), "it uses five levels of page tables, or PCIDs");

    pages_start();
    volatile uint64_t *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require_of_osv(page != MAP_FAILED && (uint64_t)page < DIMM_SPACE, "it maps memory where ranks go");
    *page = (uint64_t)page;
    uint64_t physical = pages_resolve((void *)page), *alias = osv_virtual_address(physical);
    require_of_osv(physical && osv_physical_address(alias) == physical && *alias == (uint64_t)page,
                   "its page tables have another form");
    munmap((void *)page, PAGE);
}

/* rofs fills the operations that it lacks with two stubs, which so show the order of them all. */
static bool is_rofs(const struct vnode_ops *ops)
{
    const void *const refused[] = {ops->write, ops->create, ops->remove, ops->rename, ops->make_folder,
                                   ops->remove_folder, ops->set_attributes, ops->truncate, ops->link,
                                   ops->allocate, ops->symlink};
    const void *const idle[] = {ops->seek, ops->ioctl, ops->sync, ops->forget};
    bool same = true;
    for (size_t i = 0; i < COUNT(refused); i++)
        same &= refused[i] == (void *)vop_erofs;
    for (size_t i = 0; i < COUNT(idle); i++)
        same &= idle[i] == (void *)vop_nullop;
    return same;
}

static void check_attributes(struct vnode *vnode, const struct stat *status)
{
    struct {
        struct attributes known;
        uint8_t beyond[256];
    } got;
    memset(&got, UNTOUCHED, sizeof got);
    bool same = !vnode->ops->get_attributes(vnode, &got.known) && got.known.type == VDIR &&
                got.known.mode == (status->st_mode & 07777) && got.known.number == status->st_ino &&
                got.known.system == status->st_dev && got.known.size == status->st_size;
    for (size_t i = 0; i < sizeof got.beyond; i++)
        same &= got.beyond[i] == UNTOUCHED;
    require_of_osv(same, "its struct vattr differs");
}

static void check_transfers(void)
{
    char to[4] = "";
    struct {
        struct uio known;
        uint64_t beyond[8];
    } uio = {.known = {.parts = &(struct iovec){to, sizeof to}, .count = 1, .offset = 100, .left = sizeof to}};
    require_of_osv(!uiomove("abc", 3, &uio.known) && uio.known.offset == 103 && uio.known.left == 1 &&
                   !strcmp(to, "abc"), "its struct uio differs");
}

static void check_vfs(void)
{
    struct dentry *root, *folder;
    struct stat status;
    require_of_osv(rofs_vfsops.vnode_ops == &rofs_vnops && is_rofs(&rofs_vnops), "its vnode operations differ");
    if (namei("/", &root) || namei(RUNTIME_FOLDER, &folder) || stat(RUNTIME_FOLDER, &status))
        die("the guest's disk has no " RUNTIME_FOLDER);
    struct vnode *vnode = folder->vnode;
    require_of_osv(!strcmp(folder->path, RUNTIME_FOLDER), "its struct dentry differs");
    require_of_osv(vnode->number == status.st_ino && vnode->ops == &rofs_vnops && vnode->type == VDIR &&
                   vnode->size == status.st_size && vnode->mount == root->vnode->mount,
                   "its struct vnode differs");
    require_of_osv(vnode->mount->ops == &rofs_vfsops && !strcmp(vnode->mount->path, "/") &&
                   vnode->mount->root == root, "its struct mount differs");
    check_attributes(vnode, &status);
    check_transfers();
}

static void check_sockets(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0), sending = 0, receiving = 0;
    getsockopt(fd, SOL_SOCKET, SO_SNDBUF, &sending, &(socklen_t){sizeof sending});
    getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &receiving, &(socklen_t){sizeof receiving});
    require_of_osv(osv_send_space == (unsigned)sending && osv_receive_space == (unsigned)receiving,
                   "its TCP buffers are sized otherwise");
    void *file;
    struct pollfd state = {.fd = fd, .events = POLLIN | POLLOUT};
    poll(&state, 1, 0);
    require_of_osv(!osv_hold_file(fd, &file) && osv_poll_socket(file, state.events) == state.revents,
                   "its sockets are polled otherwise");
    osv_release_file(file);
    close(fd);
}

void assumptions_check(void)
{
    check_paging();
    check_vfs();
    check_sockets();
}
