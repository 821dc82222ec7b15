/* Extended attributes, which include access control lists. */
#include "fuse/server.h"

/* The path of a descriptor is a link that must be followed. Any other must not be. */
#define BY(location, call) ((location).descriptor ? SYS_##call : SYS_l##call)

/* Asked for with no room, the reply is the size that it would need. */
static long sized_reply(struct operation *operation, long result)
{
    const struct fuse_getxattr_in *in = operation->in;
    struct fuse_getxattr_out *out = operation->out;
    if (result < 0 || in->size)
        return result;
    *out = (struct fuse_getxattr_out){.size = result};
    return sizeof *out;
}

long do_getxattr(struct operation *operation)
{
    const struct fuse_getxattr_in *in = operation->in;
    const char *name = (const char *)(in + 1);
    struct location at;
    /* The kernel may ask for this before every write. It has no effect on a nosuid mount. */
    if (!strcmp(name, "security.capability"))
        return -ENODATA;
    long result = locate(operation->node, &at)
                      ?: PROXY(BY(at, getxattr), TEXT(at.path), TEXT(name),
                               OUTPUT_UP_TO(operation->out, in->size), NUMBER(in->size));
    return location_done(&at, sized_reply(operation, result));
}

long do_listxattr(struct operation *operation)
{
    const struct fuse_getxattr_in *in = operation->in;
    struct location at;
    long result = locate(operation->node, &at)
                      ?: PROXY(BY(at, listxattr), TEXT(at.path), OUTPUT_UP_TO(operation->out, in->size),
                               NUMBER(in->size));
    return location_done(&at, sized_reply(operation, result));
}

long do_setxattr(struct operation *operation)
{
    /* Newer headers have a longer fuse_setxattr_in, which the kernel sends only if asked to. */
    const struct { uint32_t size, flags; } *in = operation->in;
    const char *name = (const char *)(in + 1), *value = name + strlen(name) + 1;
    struct location at;
    long error = locate(operation->node, &at)
                     ?: PROXY(BY(at, setxattr), TEXT(at.path), TEXT(name), INPUT(value, in->size),
                              NUMBER(in->size), NUMBER(in->flags));
    return location_done(&at, error);
}

long do_removexattr(struct operation *operation)
{
    struct location at;
    long error = locate(operation->node, &at) ?: PROXY(BY(at, removexattr), TEXT(at.path), TEXT(operation->in));
    return location_done(&at, error);
}
