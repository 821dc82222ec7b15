/* /file: the guest's own file system. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "routes.h"

static bool wants(const struct request *request, const char *operation)
{
    const char *given = http_parameter(request, "op");
    return given && !strcmp(given, operation);
}

static void report(struct response *response, bool succeeded)
{
    if (!succeeded)
        http_fail(response, errno == ENOENT ? 404 : 400, strerror(errno));
}

static bool describe(struct buffer *out, const char *path, const char *name)
{
    struct stat status;
    if (stat(path, &status))
        return false;
    buffer_print(out, "{\"pathSuffix\": ");
    json_string(out, name);
    buffer_print(out,
                 ", \"type\": \"%s\", \"length\": %ld, \"permission\": \"%o\", "
                 "\"accessTime\": %ld, \"modificationTime\": %ld, \"blockSize\": %ld, "
                 "\"owner\": \"osv\", \"group\": \"osv\", \"replication\": 1}",
                 S_ISDIR(status.st_mode) ? "DIRECTORY" : "FILE", status.st_size,
                 status.st_mode & 0777, status.st_atime, status.st_mtime, status.st_blksize);
    return true;
}

static bool list_folder(struct buffer *out, const char *path)
{
    DIR *folder = opendir(path);
    if (!folder)
        return false;
    const char *separator = "";
    buffer_print(out, "[");
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct buffer child = {0}, text = {0};
        buffer_print(&child, "%s/%s", path, entry->d_name);
        if (describe(&text, child.data, entry->d_name)) {
            buffer_print(out, "%s%s", separator, text.data);
            separator = ", ";
        }
        buffer_free(&child);
        buffer_free(&text);
    }
    buffer_print(out, "]");
    closedir(folder);
    return true;
}

static bool write_file(const char *path, const char *data, size_t size)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
    if (fd < 0)
        return false;
    for (ssize_t part; size && (part = write(fd, data, size)) > 0; data += part)
        size -= part;
    return close(fd) == 0 && !size;
}

static bool make_folders(const char *path, bool parents)
{
    struct buffer copy = {0};
    buffer_print(&copy, "%s", path);
    for (char *slash = copy.data; parents && *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(copy.data, 0777); /* the last mkdir reports whatever goes wrong here */
        *slash = '/';
    }
    buffer_free(&copy);
    return mkdir(path, 0777) == 0;
}

static void get_file(const struct request *request, struct response *response)
{
    const char *path = request->rest, *slash = strrchr(path, '/');
    if (wants(request, "GET")) {
        report(response, buffer_read_file(&response->body, path));
        if (response->status == 200)
            response->content_type = "application/octet-stream";
    } else if (wants(request, "LISTSTATUS")) {
        report(response, list_folder(&response->body, path));
    } else if (wants(request, "GETFILESTATUS")) {
        report(response, describe(&response->body, path, slash ? slash + 1 : path));
    } else {
        http_fail(response, 400, "op must be GET, LISTSTATUS or GETFILESTATUS");
    }
}

static void change_file(const struct request *request, struct response *response)
{
    const char *destination = http_parameter(request, "destination");
    const char *parents = http_parameter(request, "create_parent");
    struct buffer content = {0};
    if (wants(request, "MKDIRS"))
        report(response, make_folders(request->rest, parents && !strcmp(parents, "true")));
    else if (wants(request, "RENAME") && destination)
        report(response, rename(request->rest, destination) == 0);
    else if (wants(request, "COPY") && destination)
        report(response, buffer_read_file(&content, request->rest) &&
                             write_file(destination, content.data, content.size));
    else
        http_fail(response, 400, "op must be MKDIRS, or RENAME or COPY with a destination");
    buffer_free(&content);
}

/* The content is the body, or the one part of a multipart body. */
static void upload_file(const struct request *request, struct response *response)
{
    const char *start = request->body, *end = start + request->body_size;
    if (after(request->content_type, "multipart/form-data")) {
        struct buffer boundary = {0};
        buffer_print(&boundary, "\r\n%.*s", (int)strcspn(start, "\r"), start);
        start = memmem(start, end - start, "\r\n\r\n", 4);
        end = start ? memmem(start + 4, end - start - 4, boundary.data, boundary.size) : NULL;
        buffer_free(&boundary);
        if (!end) {
            http_fail(response, 400, "malformed multipart body");
            return;
        }
        start += 4;
    }
    report(response, write_file(request->rest, start, end - start));
}

static void delete_file(const struct request *request, struct response *response)
{
    report(response, remove(request->rest) == 0);
}

const struct route file_routes[] = {
    {"GET", "/file/*", get_file},
    {"PUT", "/file/*", change_file},
    {"POST", "/file/*", upload_file},
    {"DELETE", "/file/*", delete_file},
    {0},
};
