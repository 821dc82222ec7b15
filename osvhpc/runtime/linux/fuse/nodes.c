/* The files that the kernel knows, and their paths on the host.
 *
 * A folder is known by its name, since the host may show one folder in two places, or mount another
 * over it. Any other file is known by its inode, so that its hard links share data and locks. */
#include "fuse/server.h"

#include <search.h>

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

pthread_mutex_t nodes_lock = PTHREAD_MUTEX_INITIALIZER;

typedef int comparison(const void *, const void *);

static int compare_names(const void *one, const void *other)
{
    const struct node *a = one, *b = other;
    return COMPARE((uintptr_t)a->parent, (uintptr_t)b->parent) ?: strcmp(a->name, b->name);
}

static int compare_inodes(const void *one, const void *other)
{
    const struct node *a = one, *b = other;
    return COMPARE(a->inode, b->inode) ?: COMPARE(a->device, b->device) ?: COMPARE(a->type, b->type);
}

static struct node *find(const struct node *key, void **tree, comparison *compare)
{
    struct node **found = tfind(key, tree, compare);
    return found ? *found : NULL;
}

/* NODE takes the place of any other with its key. */
static void put(struct node *node, void **tree, comparison *compare)
{
    struct node **slot = tsearch(node, tree, compare);
    if (!slot)
        die("out of memory");
    *slot = node;
}

static void take_out(struct node *node, void **tree, comparison *compare)
{
    if (find(node, tree, compare) == node)
        tdelete(node, tree, compare);
}

static struct node *child(struct node *parent, const char *name)
{
    return find(&(struct node){.parent = parent, .name = (char *)name}, &parent->volume->by_name, compare_names);
}

struct node *node_of(struct volume *volume, uint64_t id)
{
    return id == FUSE_ROOT_ID ? &volume->root : (struct node *)(uintptr_t)id;
}

uint64_t node_id(const struct node *node)
{
    return node == &node->volume->root ? FUSE_ROOT_ID : (uintptr_t)node;
}

static void release(struct node *node, uint64_t references);

static void remove_name(struct node *node)
{
    struct node *parent = node->parent;
    if (!parent)
        return;
    take_out(node, &node->volume->by_name, compare_names);
    free(node->name);
    node->parent = NULL;
    free(node->link_target);
    node->name = node->link_target = NULL;
    release(parent, 1);
}

static void release(struct node *node, uint64_t references)
{
    if (node == &node->volume->root || (node->references -= references))
        return;
    take_out(node, &node->volume->by_inode, compare_inodes);
    remove_name(node);
    free(node);
}

/* A file that is replaced keeps its path. An open that has already looked it up then gets the new
 * file, and no error. */
static void set_name(struct node *node, struct node *parent, const char *name)
{
    struct node *replaced = child(parent, name);
    if (replaced == node)
        return;
    parent->references++;
    if (replaced && S_ISDIR(replaced->type))
        remove_name(replaced);
    remove_name(node);
    node->parent = parent;
    node->name = duplicate(name);
    put(node, &node->volume->by_name, compare_names);
}

struct node *node_found(struct volume *volume, struct node *parent, const char *name, const struct stat *status)
{
    struct node key = {.volume = volume, .type = status->st_mode & S_IFMT, .device = status->st_dev,
                       .inode = status->st_ino};
    pthread_mutex_lock(&nodes_lock);
    struct node *node = S_ISDIR(key.type) ? child(parent, name) : find(&key, &volume->by_inode, compare_inodes);
    if (!node || node->type != key.type) {
        *(node = allocate(sizeof *node)) = key;
        if (!S_ISDIR(key.type))
            put(node, &volume->by_inode, compare_inodes);
    }
    node->references++;
    if (parent)
        set_name(node, parent, name);
    pthread_mutex_unlock(&nodes_lock);
    return node;
}

/* Says whether NODE can stand for the file that its path has just led to. That may be a newer file
 * than was looked up, which will do if nothing in the guest still relies on the old one. */
bool node_adopt(struct node *node, const struct stat *status)
{
    if (node->device == status->st_dev && node->inode == status->st_ino)
        return true;
    if (node->descriptors || node->volume->cached || node->type != (status->st_mode & S_IFMT))
        return false;
    take_out(node, &node->volume->by_inode, compare_inodes);
    node->device = status->st_dev;
    node->inode = status->st_ino;
    node->version = (struct data_version){0};
    if (!find(node, &node->volume->by_inode, compare_inodes))
        put(node, &node->volume->by_inode, compare_inodes);
    return true;
}

/* It is in neither tree, so no other lookup finds it. */
struct node *node_for_fifo_end(struct node *parent, const char *name, const struct stat *status)
{
    struct node *node = allocate(sizeof *node);
    *node = (struct node){.volume = parent->volume, .parent = parent, .name = duplicate(name), .type = S_IFIFO,
                          .device = status->st_dev, .inode = status->st_ino, .references = 1, .is_fifo_end = true};
    node_hold(parent);
    return node;
}

void node_hold(struct node *node)
{
    pthread_mutex_lock(&nodes_lock);
    node->references++;
    pthread_mutex_unlock(&nodes_lock);
}

void node_release(struct node *node, uint64_t references)
{
    pthread_mutex_lock(&nodes_lock);
    release(node, references);
    pthread_mutex_unlock(&nodes_lock);
}

void node_removed(struct node *parent, const char *name)
{
    pthread_mutex_lock(&nodes_lock);
    struct node *node = child(parent, name);
    if (node)
        remove_name(node);
    pthread_mutex_unlock(&nodes_lock);
}

void node_renamed(struct node *parent, const char *name, struct node *new_parent, const char *new_name,
                  bool exchanged)
{
    pthread_mutex_lock(&nodes_lock);
    struct node *moved = child(parent, name), *other = exchanged ? child(new_parent, new_name) : NULL;
    if (moved)
        set_name(moved, new_parent, new_name);
    if (other)
        set_name(other, parent, name);
    pthread_mutex_unlock(&nodes_lock);
}

static bool prepend(char **start, const char *limit, const char *name)
{
    size_t size = strlen(name);
    if ((size_t)(*start - limit) <= size)
        return false;
    memcpy(*start -= size, name, size);
    *--*start = '/';
    return true;
}

long node_path(const struct node *node, const char *name, char path[PATH_MAX])
{
    char *start = path + PATH_MAX - 1;
    *start = '\0';
    bool fits = !name || prepend(&start, path, name);
    pthread_mutex_lock(&nodes_lock);
    for (; fits && node->parent; node = node->parent)
        fits = prepend(&start, path, node->name);
    long result = !fits ? -ENAMETOOLONG : node == &node->volume->root ? 0 : -ENOENT;
    pthread_mutex_unlock(&nodes_lock);
    if (!*start)
        *--start = '/';
    memmove(path, start, strlen(start) + 1);
    return result;
}
