/* OSv has one working folder, and takes `..` by its spelling. Here each rank has its own, and a
 * path belongs to the image or to the host by the folder that it starts with. */
#include <stdio.h>
#include <unistd.h>

#include "fs/local/local.h"

#define MOST_LINKS 40

/* Mounts, and what cloud-init made: the guest's, wherever they are. */
static struct claim {
    struct claim *next;
    char *path;
} *_Atomic claims;

void local_claim(const char *path)
{
    struct claim *claim = allocate(sizeof *claim);
    *claim = (struct claim){claims, duplicate(path)};
    while (!atomic_compare_exchange_weak(&claims, &claim->next, claim))
        continue;
}

pthread_mutex_t local_path_lock = PTHREAD_MUTEX_INITIALIZER;

/* Not OSv's realpath, which suffers from its memmove. */
static bool resolve(char left[PATH_MAX], char real[PATH_MAX])
{
    char target[PATH_MAX], *rest = left;
    int links = 0;
    for (char *name; (name = strsep(&rest, "/"));) {
        char *end = strchr(real, 0);
        if (!strcmp(name, ".."))
            *(strrchr(real, '/') ?: real) = 0;
        if (!*name || !strcmp(name, ".") || !strcmp(name, ".."))
            continue;
        if (end - real + strlen(name) + 2 > PATH_MAX)
            return errno = ENAMETOOLONG, false;
        strcpy(stpcpy(end, "/"), name);
        ssize_t size = readlink(real, target, sizeof target - 1);
        if (size < 0 && errno != EINVAL && access(real, F_OK))
            return false;
        if (size < 0)
            continue;
        if (++links > MOST_LINKS || size + strlen(rest ?: "") + 2 > PATH_MAX)
            return errno = ELOOP, false;
        strcpy(stpcpy(target + size, "/"), rest ?: "");
        *(*target == '/' ? real : end) = 0;
        rest = strcpy(left, target);
    }
    return true;
}

char *local_real_path(const char *path, char real[PATH_MAX])
{
    char left[PATH_MAX];
    if (snprintf(left, sizeof left, "%s", path) >= PATH_MAX)
        return errno = ENAMETOOLONG, NULL;
    if (*path == '/' || !getcwd(real, PATH_MAX) || !real[1])
        *real = 0;
    pthread_mutex_lock(&local_path_lock);
    bool found = resolve(left, real);
    pthread_mutex_unlock(&local_path_lock);
    return !found ? NULL : *real ? real : strcpy(real, "/");
}

static bool within(const char *path, const char *folder)
{
    const char *rest = after(path, folder);
    return rest && (!*rest || *rest == '/' || !folder[1]);
}

static bool within_any(const char *path, char **folders)
{
    while (*folders && !within(path, *folders))
        folders++;
    return *folders;
}

static bool is_guests(const struct view *view, const char *path)
{
    if (view->no_proxy)
        return true;
    for (const struct claim *claim = claims; claim; claim = claim->next)
        if (within(path, claim->path))
            return true;
    if (within_any(path, view->host_folders) || !within_any(path, view->image_folders))
        return false;
    for (char **folder = view->host_folders; *folder; folder++)
        if (within(*folder, path)) /* the way to a folder of the host's must exist */
            return !access(path, F_OK);
    return true;
}

static long tidy(const struct view *view, char *text, char full[PATH_MAX])
{
    char real[PATH_MAX], *end = full;
    *end = 0;
    for (char *name; (name = strsep(&text, "/"));) {
        if (!strcmp(name, "..")) {
            if (*full && is_guests(view, full)) {
                if (!local_real_path(full, real))
                    return -errno;
                strcpy(full, real);
            }
            *(end = strrchr(full, '/') ?: full) = 0;
        } else if (*name && strcmp(name, ".")) {
            if (strlen(name) > NAME_MAX || end - full + strlen(name) + 2 > PATH_MAX)
                return -ENAMETOOLONG;
            end = stpcpy(stpcpy(end, "/"), name);
        }
    }
    if (!*full)
        strcpy(full, "/");
    return 0;
}

long local_locate(struct rank *rank, int folder, const char *path, char full[PATH_MAX])
{
    const struct view *view = rank->view;
    struct local_file *file = local_find(folder);
    char whole[PATH_MAX], text[PATH_MAX];
    *full = 0;
    if (!path || *path != '/') {
        if (folder != AT_FDCWD && !file)
            return view->no_proxy ? -EBADF : 0;
        if (file && !file->path)
            return -ENOTDIR;
        if (!file && (!path || !*path))
            return path ? -ENOENT : -EFAULT;
    }
    bool relative = !path || *path != '/';
    const char *base = !relative ? "" : file ? file->path : view->cwd;
    if (snprintf(whole, sizeof whole, "%s/%s", base, path ?: "") >= PATH_MAX)
        return -ENAMETOOLONG;
    long error = tidy(view, strcpy(text, whole), full);
    if (error || is_guests(view, full))
        return error ?: 1;
    if (!relative || !(file || view->cwd_is_local))
        *full = 0;
    return 0;
}
