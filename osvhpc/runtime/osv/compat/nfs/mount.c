/* No release of OSv has an NFS module. This mounts an export through the image's libnfs, as a
 * file system of the kernel's, so that programs of both kinds see it. */
#include <dlfcn.h>
#include <sys/mount.h>
#include <unistd.h>

#include "init/boot_script.h"
#include "compat/nfs/libnfs.h"
#include "fs/local/local.h"

#define LIBRARY "/osvhpc/libnfs.so"
#define HOST_IN_USER_NETWORK "10.0.2.2"
#define MOUNT_SECONDS 10
#define FIRST_SYSTEM 0x6e660000

struct libnfs libnfs;

/* Nothing serves in the guest itself, so a loopback address can only mean QEMU's host. */
const char *outside_name(const char *host)
{
    return after(host, "127.") || !strcmp(host, "localhost") ? HOST_IN_USER_NETWORK : host;
}

static int take_export(struct vfs_mount *mount, const char *source, int flags, const void *export)
{
    (void)source, (void)flags;
    mount->data = (void *)export;
    return export ? 0 : EINVAL;
}

static int describe(struct vfs_mount *mount, struct statfs *out)
{
    struct export *export = mount->data;
    struct statvfs in;
    pthread_mutex_lock(&export->lock);
    int error = libnfs.statvfs(export->context, "/", &in);
    pthread_mutex_unlock(&export->lock);
    if (!error)
        *out = (struct statfs){.f_type = NFS_MAGIC, .f_bsize = in.f_bsize, .f_frsize = in.f_frsize,
                               .f_blocks = in.f_blocks, .f_bfree = in.f_bfree, .f_bavail = in.f_bavail,
                               .f_files = in.f_files, .f_ffree = in.f_ffree, .f_namelen = NAME_MAX};
    return -error;
}

static char *load_library(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW);
    if (!library)
        return duplicate("the image has no NFS client; add nfs to `require`, and compose it again");
#define LOAD(result, name, ...)                          \
    if (!(libnfs.name = dlsym(library, "nfs_" #name)))   \
        return duplicate("the image's libnfs lacks nfs_" #name "; use libnfs 4 or 5");
    LIBNFS_CALLS(LOAD)
    if (!(libnfs.set_next_call = dlsym(library, "rpc_set_next_xid")))
        return duplicate("the image's libnfs lacks rpc_set_next_xid; use libnfs 4 or 5");
    nfs_vfsops.mount = take_export;
    nfs_vfsops.statfs = describe;
    nfs_vfsops.vnode_ops = &nfs_file_ops;
    return NULL;
}

static char *explain(const char *url, const char *reason, int error)
{
    if (error == -EACCES || strstr(reason, "ACCES") || strstr(reason, "PERM") || strstr(reason, "not accepted"))
        return text_print("%s is forbidden to this user or node (%s); check the path and its rights, and "
                          "export it with `insecure`, as QEMU connects from an unprivileged port; any user of the node "
                          "can then claim any uid on it, so add `all_squash` and export nothing private", url, reason);
    if (error == -ENOENT || strstr(reason, "NOENT"))
        return text_print("%s does not exist, or is forbidden to this node (%s); check the path", url, reason);
    return text_print("%s is unreachable (%s); check the address, and that the server offers NFS 3", url, reason);
}

struct attempt {
    void *context;
    struct nfs_url *parts;
    atomic_int result; /* positive until it is known */
};

static void *attempt_mount(void *argument)
{
    struct attempt *attempt = argument;
    attempt->result = libnfs.mount(attempt->context, outside_name(attempt->parts->server), attempt->parts->path)
                          ?: libnfs.access(attempt->context, "/", X_OK);
    return NULL;
}

static char *connect_to(void *context, const char *url)
{
    struct nfs_url *parts = libnfs.parse_url_dir(context, url);
    if (!parts || !parts->server || !*parts->server || !parts->path)
        return text_print("%s is not an NFS address; write nfs://SERVER/EXPORT", url);
    if (strstr(url, "version=4")) /* libnfs 4 loses modes, and its place in the order of opens */
        return text_print("%s asks for NFS 4, and OSv guests speak NFS 3; leave the version out", url);
    if (boot_user_is_fixed)
        libnfs.set_uid(context, boot_uid), libnfs.set_gid(context, boot_gid);
    libnfs.set_dircache(context, 0); /* other guests change the same folders */
    libnfs.umask(context, 0);
    /* Calls wait for the server, as on a hard mount. libnfs times them by a clock that OSv lacks. */
    libnfs.set_timeout(context, -1);
    /* It numbers them from the time since boot and the pid, which all guests have in common. */
    libnfs.set_next_call(libnfs.get_rpc_context(context), __builtin_ia32_rdtsc() * 0x9e3779b1);
    struct attempt *attempt = allocate(sizeof *attempt);
    *attempt = (struct attempt){context, parts, 1};
    start_thread(attempt_mount, attempt, -1);
    for (int64_t end = clock_now() + MOUNT_SECONDS * BILLION; attempt->result > 0; usleep(2000))
        if (clock_now() > end)
            return explain(url, text_print("no answer within %d s", MOUNT_SECONDS), 0);
    int error = attempt->result;
    free(attempt);
    libnfs.destroy_url(parts);
    return error ? explain(url, libnfs.get_error(context) ?: strerror(-error), error) : NULL;
}

char *nfs_attach(const char *url, const char *folder)
{
    static int count;
    char real[PATH_MAX], *problem = nfs_vfsops.vnode_ops == &nfs_file_ops ? NULL : load_library();
    if (problem)
        return problem;
    make_folders(folder);
    if (*folder != '/' || !local_real_path(folder, real) || !real[1])
        return text_print("cannot mount at '%s'; name a folder other than the root, by its whole path", folder);
    struct export *export = allocate(sizeof *export);
    pthread_mutex_init(&export->lock, NULL);
    export->system = FIRST_SYSTEM + count++;
    export->root = remote_create(export, duplicate(""));
    if ((problem = connect_to(export->context = libnfs.init_context(), url)))
        return problem;
    if (mount(url, real, "nfs", strstr(url, "?ro=1") || strstr(url, "&ro=1") ? MOUNT_READ_ONLY : 0, export))
        return text_print("cannot mount at %s: %s", folder, strerror(errno));
    local_claim(real);
    return NULL;
}

/* Of fstab's options, only those that libnfs has a name for count. The version is always 3. */
char *nfs_attach_as_fstab(const char *source, const char *folder, char *options)
{
    static const char *const names[][2] = {
        {"port", "nfsport"}, {"mountport", "mountport"}, {"uid", "uid"}, {"gid", "gid"}, {"ro", "ro"}};
    int server = strcspn(source, ":");
    struct buffer url = {0};
    char separator = '?';
    buffer_print(&url, "nfs://%.*s%s", server, source, source + server + !!source[server]);
    for (char *value; (value = strsep(&options, ","));) {
        const char *name = strsep(&value, "=");
        for (size_t i = 0; i < COUNT(names); i++) {
            if (!strcmp(name, names[i][0])) {
                buffer_print(&url, "%c%s=%s", separator, names[i][1], value ?: "1");
                separator = '&';
            }
        }
    }
    char *problem = nfs_attach(url.data, folder);
    buffer_free(&url);
    return problem;
}
