/* An image's root is read-only, and OSv's ram disk leaves old bytes in holes. This lays changes,
 * kept in memory, over the root. The VFS locks each vnode for us, and a folder for its entries. */
#include "fs/local/local.h"
#include "mm/mm.h"
#include "compat/osv_vfs.h"

#define OWN_ENTRIES (1L << 40) /* a folder's offsets below this are the disk's entries */
#define FIRST_OWN (1UL << 32)  /* the disk's inodes are below; ours are numbered by address */
#define SPARE_MEMORY (16UL << 20)

struct entry {
    struct entry *next;
    struct node *node; /* none: the disk's entry of this name is gone */
    off_t offset;
    char name[];
};

/* Never freed, so that no number is used twice. */
struct node {
    uint64_t number;
    mode_t mode;
    bool own; /* a folder of the disk's is not, though it may have entries here */
    atomic_int vnodes, more_names; /* its count of hard links is 1 + more_names */
    struct timespec accessed, modified;
    struct buffer content;
    struct entry *entries;
};

int boot_uid, boot_gid;
static struct vnode_ops disk, own_ops;
static dev_t root_system;
static _Atomic off_t last_offset = OWN_ENTRIES;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for the next two */
static struct node **changed;
static size_t changed_count;

static struct node *node_of(uint64_t number, bool make)
{
    if (number >= FIRST_OWN)
        return (struct node *)number;
    pthread_mutex_lock(&lock);
    if (make && number >= changed_count) {
        changed = resize(changed, 2 * (number + 1) * sizeof *changed);
        while (changed_count < 2 * (number + 1))
            changed[changed_count++] = NULL;
    }
    if (make && !changed[number])
        (changed[number] = allocate(sizeof **changed))->number = number;
    struct node *node = number < changed_count ? changed[number] : NULL;
    pthread_mutex_unlock(&lock);
    return node;
}

bool overlay_is_pristine(const struct stat *status)
{
    struct node *node = status->st_dev == root_system ? node_of(status->st_ino, false) : NULL;
    return status->st_dev == root_system && !(node && node->own);
}

static void touch(struct node *node)
{
    clock_gettime(CLOCK_REALTIME, &node->modified);
}

static struct entry **find(struct node *folder, const char *name)
{
    struct entry **slot = &folder->entries;
    while (*slot && strcmp((*slot)->name, name))
        slot = &(*slot)->next;
    return slot;
}

static void set_entry(struct vnode *parent, const char *name, struct node *node)
{
    struct node *folder = node_of(parent->number, true);
    struct entry **slot = find(folder, name), *entry = *slot;
    if (!entry) {
        entry = *slot = allocate(sizeof *entry + strlen(name) + 1);
        strcpy(entry->name, name);
        entry->offset = ++last_offset;
    }
    entry->node = node;
    if (!node && folder->own) {
        *slot = entry->next;
        free(entry);
    }
    touch(folder);
}

static void attach(struct vnode *vnode, struct node *node)
{
    node->vnodes += vnode->ops != &own_ops;
    vnode->ops = &own_ops;
    vnode->type = vnode_type(node->mode);
    vnode->mode = node->mode;
    vnode->size = node->content.size;
}

static int set_size(struct vnode *vnode, struct node *node, size_t size)
{
    struct buffer *content = &node->content;
    if (size > content->capacity) {
        if (size > memory_total() || size + size / 2 + SPARE_MEMORY > memory_free())
            return ENOSPC;
        content->data = resize(content->data, content->capacity = size + size / 2);
    }
    if (size > content->size)
        memset(content->data + content->size, 0, size - content->size);
    vnode->size = content->size = size;
    touch(node);
    return 0;
}

static int copy_up(struct vnode *vnode)
{
    if (vnode->ops == &own_ops || vnode->type != VREG)
        return vnode->ops == &own_ops ? 0 : EXDEV;
    struct node *node = node_of(vnode->number, true);
    size_t size = vnode->size;
    int error = set_size(vnode, node, size)
                    ?: disk.read(vnode, NULL, &(struct uio){&(struct iovec){node->content.data, size}, 1, 0, size, 0}, 0);
    node->mode = S_IFREG | 0755;
    if ((node->own = !error))
        attach(vnode, node);
    return error;
}

static int look_up(struct vnode *parent, char *name, struct vnode **found)
{
    struct node *folder = node_of(parent->number, false), *node;
    struct entry *entry = folder ? *find(folder, name) : NULL;
    int error = 0;
    if (entry ? !entry->node : folder && folder->own)
        return parent->type == VDIR ? ENOENT : ENOTDIR;
    if (entry)
        vget(parent->mount, entry->node->number, found);
    else if ((error = disk.look_up(parent, name, found)))
        return error;
    if ((node = node_of((*found)->number, false)) && node->own)
        attach(*found, node);
    else
        (*found)->mode = 0755;
    return 0;
}

static int read_folder(struct vnode *vnode, struct vfs_file *file, struct dirent *out)
{
    struct node *folder = node_of(vnode->number, false);
    off_t offset = file_offset(file);
    if (offset < 2) {
        *out = (struct dirent){.d_ino = vnode->number, .d_off = offset + 1, .d_type = DT_DIR};
        strcpy(out->d_name, offset ? ".." : ".");
        file_setoffset(file, offset + 1);
        return 0;
    }
    while (offset < OWN_ENTRIES && !(folder && folder->own) && !disk.read_folder(vnode, file, out))
        if (!folder || !*find(folder, out->d_name))
            return 0;
    struct entry *entry = folder ? folder->entries : NULL;
    while (entry && (!entry->node || entry->offset <= offset))
        entry = entry->next;
    if (!entry)
        return ENOENT;
    *out = (struct dirent){.d_ino = entry->node->number, .d_off = entry->offset, .d_type = IFTODT(entry->node->mode)};
    strcpy(out->d_name, entry->name);
    file_setoffset(file, entry->offset);
    return 0;
}

static int add(struct vnode *parent, const char *name, mode_t mode, const char *text)
{
    if (strlen(name) > NAME_MAX)
        return ENAMETOOLONG;
    struct node *node = allocate(sizeof *node);
    *node = (struct node){.number = (uint64_t)node, .mode = mode, .own = true};
    if (text)
        buffer_add(&node->content, text, strlen(text));
    touch(node);
    node->accessed = node->modified;
    set_entry(parent, name, node);
    return 0;
}

static int create(struct vnode *parent, char *name, mode_t mode) { return add(parent, name, mode, NULL); }
static int make_link(struct vnode *parent, char *name, char *to) { return add(parent, name, S_IFLNK | 0777, to); }

static int remove_entry(struct vnode *parent, struct vnode *vnode, char *name)
{
    node_of(vnode->number, true)->more_names--;
    set_entry(parent, name, NULL);
    return 0;
}

static int add_name(struct vnode *parent, struct vnode *vnode, char *name)
{
    int error = strlen(name) > NAME_MAX ? ENAMETOOLONG : copy_up(vnode);
    if (error)
        return error;
    node_of(vnode->number, false)->more_names++;
    set_entry(parent, name, node_of(vnode->number, false));
    return 0;
}

static int move(struct vnode *from, struct vnode *vnode, char *old_name, struct vnode *to,
                struct vnode *replaced, char *name)
{
    int error = strlen(name) > NAME_MAX ? ENAMETOOLONG : copy_up(vnode);
    if (error)
        return error;
    if (replaced)
        node_of(replaced->number, true)->more_names--;
    set_entry(from, old_name, NULL);
    set_entry(to, name, node_of(vnode->number, false));
    return 0;
}

static int open_file(struct vfs_file *file)
{
    return file_flags(file) & OPEN_TO_WRITE ? copy_up(file_dentry(file)->vnode) : 0;
}

static int read_link(struct vnode *vnode, struct uio *uio)
{
    struct buffer *content = &node_of(vnode->number, false)->content;
    if (vnode->type == VDIR || uio->offset < 0)
        return vnode->type == VDIR ? EISDIR : EINVAL;
    return (size_t)uio->offset < content->size ? uiomove(content->data + uio->offset, content->size - uio->offset, uio) : 0;
}

static int read_file(struct vnode *vnode, struct vfs_file *file, struct uio *uio, int flags)
{
    (void)file, (void)flags;
    return read_link(vnode, uio);
}

static int write_file(struct vnode *vnode, struct uio *uio, int flags)
{
    struct node *node = node_of(vnode->number, false);
    if (flags & WRITE_APPENDS)
        uio->offset = node->content.size;
    size_t end = uio->offset + uio->left;
    return uio->offset < 0 ? EINVAL : set_size(vnode, node, GREATER(end, node->content.size))
                                          ?: uiomove(node->content.data + uio->offset, uio->left, uio);
}

static int truncate_file(struct vnode *vnode, off_t size)
{
    if (vnode->type != VREG || size < 0)
        return vnode->type == VDIR ? EISDIR : EINVAL;
    return copy_up(vnode) ?: set_size(vnode, node_of(vnode->number, false), size);
}

static int get_attributes(struct vnode *vnode, struct attributes *out)
{
    struct node *node = node_of(vnode->number, false);
    *out = (struct attributes){.mode = vnode->mode & 07777, .links = 1 + (node ? node->more_names : 0),
                               .uid = boot_uid, .gid = boot_gid, .system = root_system,
                               .number = vnode->number, .size = vnode->size};
    if (node)
        out->accessed = node->accessed, out->modified = out->changed = node->modified;
    return 0;
}

static int set_attributes(struct vnode *vnode, struct attributes *in)
{
    int error = vnode->type == VREG ? copy_up(vnode) : 0;
    struct node *node = node_of(vnode->number, true);
    if (in->mask & SET_MODE)
        node->mode = (node->mode & S_IFMT) | (in->mode & 07777);
    node->accessed = in->mask & SET_ACCESSED ? in->accessed : node->accessed;
    node->modified = in->mask & SET_MODIFIED ? in->modified : node->modified;
    return error;
}

static int forget(struct vnode *vnode)
{
    struct node *node = node_of(vnode->number, false);
    if (!--node->vnodes && node->more_names < 0)
        buffer_free(&node->content);
    return 0;
}

static int describe(struct vfs_mount *mount, struct statfs *out)
{
    (void)mount;
    *out = (struct statfs){.f_bsize = PAGE, .f_frsize = PAGE, .f_blocks = memory_total() / PAGE,
                           .f_bfree = memory_free() / PAGE, .f_bavail = memory_free() / PAGE, .f_namelen = NAME_MAX};
    return 0;
}

void overlay_start(void)
{
    struct dentry *root;
    struct stat status;
    if (stat("/", &status) || namei("/", &root))
        die("the image has no root");
    root_system = status.st_dev;
    struct vnode_ops *ops = root->vnode->ops;
    disk = *ops;
    ops->open = open_file, ops->truncate = truncate_file, ops->link = add_name;
    ops->look_up = look_up, ops->read_folder = read_folder, ops->rename = move;
    ops->create = ops->make_folder = create, ops->symlink = make_link;
    ops->remove = ops->remove_folder = remove_entry;
    ops->get_attributes = get_attributes, ops->set_attributes = set_attributes;
    own_ops = *ops;
    own_ops.read = read_file, own_ops.write = write_file, own_ops.read_link = read_link;
    own_ops.forget = forget, own_ops.map_page = own_ops.allocate = NULL;
    root->vnode->mode = 0755;
    root->vnode->mount->flags &= ~MOUNT_READ_ONLY;
    root->vnode->mount->ops->statfs = describe;
}
