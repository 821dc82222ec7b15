/* Follows a path as Linux would after a chroot into the root, with the binds mounted in it. */
#include <stdio.h>

#include "root.h"

#define MOST_LINKS 40

struct bind *binds;
size_t bind_count;
atomic_long working_node = ON_HOST;

long node_at(const char *path, char host[PATH_MAX])
{
    const struct bind *above = NULL;
    const char *rest, *shortest = NULL;
    for (const struct bind *bind = binds; bind < binds + bind_count; bind++) {
        if (!(rest = after(path, bind->path)) || (*rest && *rest != '/'))
            continue;
        if (bind->source && (!above || rest > shortest))
            above = bind, shortest = rest;
        else if (!bind->source && !*rest)
            return entry_count + (bind - binds);
    }
    if (above && *above->source)
        return snprintf(host, PATH_MAX, "%s%s", above->source, shortest) < PATH_MAX ? ON_HOST : ABSENT;
    long number = entry_find(path);
    return number < 0 ? ABSENT : number;
}

struct entry node_entry(long node)
{
    return node < entry_count ? *entry_at(node) : (struct entry){.mode = S_IFDIR | 0755, .inode = node + 1, .links = 1};
}

void node_path(long node, char path[PATH_MAX])
{
    if (node < entry_count)
        entry_path(node, path);
    else
        strcpy(path, binds[node - entry_count].path);
}

const struct bind *bind_with_source(const char *host_path)
{
    const struct bind *found = NULL;
    const char *rest, *shortest = NULL;
    for (const struct bind *bind = binds; bind < binds + bind_count; bind++)
        if (bind->source && *bind->source && (rest = after(host_path, bind->source)) && (!*rest || *rest == '/') &&
            (!found || rest > shortest || (rest == shortest && !strcmp(bind->path, bind->source))))
            found = bind, shortest = rest;
    return found;
}

long path_in_root(char path[PATH_MAX])
{
    char mapped[PATH_MAX];
    if (!is_sandbox) /* every folder is bound at its own path */
        return 0;
    const struct bind *bind = bind_with_source(path);
    if (!bind || snprintf(mapped, sizeof mapped, "%s%s", bind->path, path + strlen(bind->source)) >= PATH_MAX)
        return -ENOENT;
    strcpy(path, mapped);
    return 0;
}

static void add_bind(const char *path, const char *source, bool is_writable)
{
    binds = resize(binds, (bind_count + 1) * sizeof *binds);
    binds[bind_count++] = (struct bind){duplicate(path), source, is_writable};
}

void tree_start(void)
{
    char path[PATH_MAX], host[PATH_MAX];
    for (size_t i = 0; option("bind", i) && option("source", i); i++)
        if (*option("bind", i) == '/' && strlen(option("bind", i)) < PATH_MAX)
            add_bind(option("bind", i), option("source", i), !strcmp(option("writable", i) ?: "", "1"));
    for (size_t i = 0, given = bind_count; i < given; i++) {
        strcpy(path, binds[i].path);
        for (char *slash; (slash = strrchr(path, '/')) > path;) {
            *slash = 0;
            long node = node_at(path, host);
            if (node == ABSENT || (node >= 0 && !S_ISDIR(node_entry(node).mode)))
                add_bind(path, NULL, false);
        }
    }
    struct place start; /* a working folder such as / or /usr is not bound, and means the root's */
    if (!getcwd(path, sizeof path))
        return;
    if (tree_resolve(AT_FDCWD, path, FOLLOWS, &start))
        working_node = 0;
    else if (start.node != ON_HOST)
        working_node = GREATER(start.node, 0);
}

/* Whether the host can take a relative path as it is: it only goes down, and through no link. */
static bool stays_below(int folder, const char *path, enum last_link last)
{
    char part[PATH_MAX], target;
    strcpy(part, path);
    for (char *name = part, *end;; name = end + 1) {
        char next = *(end = strchrnul(name, '/'));
        *end = 0;
        bool is_followed = next || last == FOLLOWS;
        if (!strcmp(name, "..") || (is_followed && readlinkat(folder, part, &target, 1) >= 0))
            return false;
        if (!(*end = next))
            return true;
    }
}

static long read_link(const char *link, char target[PATH_MAX])
{
    long size = readlink(link, target, PATH_MAX - 1);
    target[GREATER(size, 0)] = 0;
    return size < 0 ? -errno : size;
}

long descriptor_path(int fd, char host_path[PATH_MAX])
{
    char link[32];
    if (fd == AT_FDCWD)
        return getcwd(host_path, PATH_MAX) ? 0 : -errno;
    snprintf(link, sizeof link, DESCRIPTORS "/%d", fd);
    return read_link(link, host_path) < 0 ? -EBADF : 0;
}

static long path_of_folder(int folder, char path[PATH_MAX])
{
    return descriptor_path(folder, path) ?: *path == '/' ? path_in_root(path) : -ENOTDIR;
}

bool tree_name_target(const char *link, char target[PATH_MAX])
{
    struct stat status;
    uint64_t pid = getpid();
    const char *name = after(link, DESCRIPTORS "/") ?: parse_number(after(link, "/proc/"), &pid);
    if (is_sandbox && !after(link, DESCRIPTORS "/"))
        return true;
    bool is_cwd = name && !strcmp(name, "/cwd");
    long node = is_cwd && pid == (uint64_t)getpid() ? working_node : handle_node_of_link(target);
    if (node != ON_HOST)
        node_path(node, target);
    else if (is_sandbox) /* a folder is found by its name, since a path may go on from it */
        return !path_in_root(target) && !stat(link, &status) && S_ISDIR(status.st_mode) && status.st_nlink;
    if (!*target)
        strcpy(target, "/");
    return node != ON_HOST || is_cwd || !name || !strcmp(name, "/root");
}

/* Gives the size of the link's target, or 0 if the place is no link. */
static long target_of(struct place *place, bool is_last, char target[PATH_MAX])
{
    if (place->node == ABSENT)
        return is_last ? 0 : -ENOENT;
    if (place->node == ON_HOST) {
        long size = read_link(place->path, target);
        return size == -EINVAL || (size < 0 && is_last) ? 0 : size;
    }
    struct entry entry = node_entry(place->node);
    long size = S_ISLNK(entry.mode) ? entry_read(&entry, target, PATH_MAX - 1, 0) : 0;
    target[GREATER(size, 0)] = 0;
    return size;
}

static long require_folder(const struct place *place)
{
    struct stat status;
    if (place->node != ON_HOST)
        return place->node == ABSENT ? -ENOENT : S_ISDIR(node_entry(place->node).mode) ? 0 : -ENOTDIR;
    return stat(place->path, &status) ? -errno : S_ISDIR(status.st_mode) ? 0 : -ENOTDIR;
}

static long append(char path[PATH_MAX], const char *text, size_t size)
{
    size_t used = strlen(path);
    if (used + size >= PATH_MAX)
        return -ENAMETOOLONG;
    *(char *)mempcpy(path + used, text, size) = 0;
    return 0;
}

/* DONE is the path so far, without links. LEFT is what remains. */
static long walk(char done[PATH_MAX], char left[PATH_MAX], enum last_link last, struct place *place)
{
    char target[PATH_MAX];
    const char *rest = left, *ending = "";
    place->node = node_at(done, place->path);
    for (int links = 0; *(rest += strspn(rest, "/"));) {
        const char *name = rest;
        size_t size = (rest = strchrnul(name, '/')) - name;
        bool is_last = !rest[strspn(rest, "/")], is_dots = size <= 2 && strspn(name, ".") == size;
        long error = is_dots || place->node != ON_HOST ? require_folder(place) : 0;
        if (error || size > NAME_MAX)
            return error ?: -ENAMETOOLONG;
        if (is_dots && size == 2)
            *(strrchr(done, '/') ?: done) = 0;
        if (!is_dots && (append(done, "/", 1) || append(done, name, size)))
            return -ENAMETOOLONG;
        place->node = node_at(done, place->path);
        ending = is_dots ? "/." : *rest ? "/" : "";
        if (is_dots || (is_last && (last == STOPS || (last == FOLLOWS_IF_SLASH && !*rest))))
            continue;
        if ((error = target_of(place, is_last, target)) < 0)
            return error;
        if (!error)
            continue;
        if (++links > MOST_LINKS)
            return -ELOOP;
        if (place->node == ON_HOST && !tree_name_target(place->path, target))
            return append(place->path, rest, strlen(rest));
        if (append(target, rest, strlen(rest)))
            return -ENAMETOOLONG;
        *(*target == '/' ? done : strrchr(done, '/')) = 0;
        place->node = node_at(done, place->path);
        rest = strcpy(left, target);
    }
    if (place->node == ON_HOST)
        return append(place->path, ending, strlen(ending));
    return *ending && place->node != ABSENT ? require_folder(place) : 0;
}

long tree_resolve(int folder, const char *path, enum last_link last, struct place *place)
{
    char done[PATH_MAX] = "", left[PATH_MAX];
    if (strlen(path) >= PATH_MAX)
        return -ENAMETOOLONG;
    place->folder = folder;
    place->pinned = -1;
    if (*path != '/') {
        place->node = folder == AT_FDCWD ? working_node : handle_node(folder);
        if (!*path || (place->node == ON_HOST && !is_sandbox && stays_below(folder, path, last))) {
            strcpy(place->path, path);
            return 0;
        }
        long error = place->node == ON_HOST ? path_of_folder(folder, done) : 0;
        if (error)
            return error;
        if (place->node != ON_HOST)
            node_path(place->node, done);
        if (!strcmp(done, "/"))
            *done = 0;
    }
    place->folder = AT_FDCWD;
    return walk(done, strcpy(left, path), last, place);
}
