/* The `cloud-init` package. Its only source is a NoCloud disk: no address is ever asked for data. */
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "init/boot_script.h"
#include "fs/local/local.h"
#include "init/yaml.h"

#define CALL_TRIES 10
#define CALL_SECONDS 5
#define WRONG(node, format, ...) text_print("user-data:%d: " format, (node)->line, ##__VA_ARGS__)
#define FIELD(map, key) yaml_text(yaml_find(map, key))

static const char *instance_id;

static char *set_hostname(const struct yaml *node)
{
    const char *name = yaml_text(node);
    return name && strlen(name) <= 64 && !sethostname(name, strlen(name))
               ? NULL : WRONG(node, "give a host name of at most 64 characters");
}

static char *set_variable(const struct yaml *item)
{
    if (item->kind > YAML_TEXT || !*item->key || strchr(item->key, '='))
        return WRONG(item, "write NAME: VALUE");
    boot_override(item->key, yaml_text(item) ?: "");
    return NULL;
}

static char *write_file(const struct yaml *item, const char *path, const struct buffer *content, int flags)
{
    char *folder = duplicate(path);
    *(strrchr(folder, '/') ?: folder) = 0;
    make_folders(folder);
    free(folder);
    local_claim(path);
    int fd = open(path, O_WRONLY | O_CREAT | flags, 0644);
    bool written = fd >= 0 && write(fd, content->data, content->size) == (ssize_t)content->size;
    return fd < 0 || close(fd) || !written ? WRONG(item, "cannot write %s: %s", path, strerror(errno)) : NULL;
}

static bool decode_base64(const char *text, struct buffer *out)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (uint32_t bits = 0, count = 0; *(text += strspn(text, "= \n")); text++) {
        if (!strchr(digits, *text))
            return false;
        bits = bits << 6 | (strchr(digits, *text) - digits);
        if ((count += 6) >= 8)
            buffer_add(out, &(uint8_t){bits >> (count -= 8)}, 1);
    }
    return true;
}

static char *write_listed_file(const struct yaml *item)
{
    const struct yaml *content = yaml_find(item, "content");
    const char *path = FIELD(item, "path"), *encoding = FIELD(item, "encoding") ?: "text/plain";
    const char *permissions = FIELD(item, "permissions");
    bool coded = !strcmp(encoding, "b64") || !strcmp(encoding, "base64");
    struct buffer data = yaml_text(content) && !coded ? content->text : (struct buffer){0};
    if (!path)
        return WRONG(item, "a file needs a path");
    if (coded ? !decode_base64(yaml_text(content) ?: "", &data) : strcmp(encoding, "text/plain"))
        return WRONG(item, "the content must be plain text, or base64 with `encoding: b64`");
    char *problem = write_file(item, path, &data, strchr("tTyY1", *(FIELD(item, "append") ?: "-")) ? O_APPEND : O_TRUNC);
    mode_t mode = 0;
    for (const char *digit = permissions; digit && *digit; digit++)
        mode = *digit >= '0' && *digit <= '7' ? mode << 3 | (*digit - '0') : mode;
    if (!problem && permissions)
        chmod(path, mode & 07777);
    return problem;
}

static char *write_named_file(const struct yaml *item)
{
    return item->kind > YAML_TEXT ? WRONG(item, "write PATH: CONTENT") : write_file(item, item->key, &item->text, O_TRUNC);
}

static char *mount_listed(const struct yaml *item)
{
    const char *field[4] = {NULL, NULL, "nfs", ""};
    const struct yaml *part = item->kind == YAML_LIST ? item->first : NULL;
    for (size_t i = 0; part && i < COUNT(field); i++, part = part->next)
        field[i] = yaml_text(part) ?: field[i];
    if (!field[0] || !field[1] || !strstr(field[0], ":/") || (!after(field[2], "nfs") && strcmp(field[2], "auto")))
        return WRONG(item, "only NFS can be mounted; write [SERVER:/EXPORT, /FOLDER, nfs, OPTIONS]");
    return nfs_attach_as_fstab(field[0], field[1], duplicate(field[3]));
}

static char *run_words(const struct yaml *item, char **words, bool detached)
{
    size_t count = 0;
    while (words && words[count])
        count++;
    if (count && (!strcmp(words[count - 1], "&") || !strcmp(words[count - 1], "&!")))
        words[--count] = NULL, detached = true;
    if (!count)
        return WRONG(item, "give a program and its arguments, with every quote closed");
    struct command *command = command_start(words, false);
    int status = detached && !command_finished(command) ? 0 : command_wait(command);
    return status ? WRONG(item, "%s ended with status %d", *words, status) : NULL;
}

static char *run_listed(const struct yaml *item)
{
    char **words = yaml_text(item) ? words_split(item->text.data) : NULL;
    for (const struct yaml *word = item->kind == YAML_LIST ? item->first : NULL; word; word = word->next)
        words_add(&words, word->text.data);
    return run_words(item, words, false);
}

/* OSv's own module takes REST requests. */
static char *run_request(const struct yaml *item)
{
    const char *name = after(FIELD(item, "POST") ?: "", "/env/");
    if (after(FIELD(item, "PUT") ?: "", "/app"))
        return run_words(item, words_split(FIELD(item, "command") ?: ""), true);
    if (!name || !FIELD(item, "val"))
        return WRONG(item, "only `PUT: /app` with a command, and `POST: /env/NAME` with a val, can be run");
    boot_override(name, FIELD(item, "val"));
    return NULL;
}

static bool post(const char *host, const char *port, const struct buffer *request)
{
    struct addrinfo *found, wish = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    char answer[12] = "";
    if (getaddrinfo(outside_name(host), port, &wish, &found))
        return false;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){CALL_SECONDS, 0}, sizeof(struct timeval));
    if (!connect(fd, found->ai_addr, found->ai_addrlen) && send(fd, request->data, request->size, MSG_NOSIGNAL) > 0)
        recv(fd, answer, sizeof answer, MSG_WAITALL);
    close(fd);
    freeaddrinfo(found);
    return answer[strlen("HTTP/1.1 ")] == '2';
}

static void add_escaped(struct buffer *out, const char *name, const char *text)
{
    for (buffer_print(out, "%s", name); *text; text++)
        buffer_print(out, *text > ' ' && !strchr("%&+=#?/", *text) ? "%c" : "%%%02X", (uint8_t)*text);
}

static char *phone_home(const struct yaml *node)
{
    const char *url = after(FIELD(node, "url") ?: "", "http://"), *mark;
    struct buffer body = {0}, request = {0};
    char name[80] = "";
    uint64_t tries = CALL_TRIES;
    if (!url || (FIELD(node, "tries") && !parse_number(FIELD(node, "tries"), &tries)))
        return WRONG(node, "phone_home needs a url that starts with http://, and may have a number of tries");
    gethostname(name, sizeof name - 1);
    add_escaped(&body, "instance_id=", instance_id), add_escaped(&body, "&hostname=", name), add_escaped(&body, "&fqdn=", name);
    char *host = strndup(url, strcspn(url, "/")), *port = host;
    const char *path = url[strlen(host)] ? url + strlen(host) : "/";
    buffer_print(&request, "POST %.*s", (int)((mark = strstr(path, "$INSTANCE_ID") ?: strchr(path, 0)) - path), path);
    add_escaped(&request, "", *mark ? instance_id : "");
    buffer_print(&request, "%s HTTP/1.0\r\nHost: %s\r\nContent-Type: application/x-www-form-urlencoded\r\n"
                           "Content-Length: %zu\r\n\r\n%s", after(mark, "$INSTANCE_ID") ?: "", host, body.size, body.data);
    for (strsep(&port, ":"); !post(host, port ?: "80", &request); sleep(1))
        if (tries-- <= 1)
            return WRONG(node, "http://%s did not take the call back; check the address", url);
    return NULL;
}

/* In the order in which they are done. A list or a map is handled item by item. */
static const struct {
    const char *key;
    unsigned items;
    char *(*handle)(const struct yaml *);
} keys[] = {
    {"hostname", 0, set_hostname}, {"env", YAML_MAP, set_variable}, {"bootcmd", YAML_LIST, run_listed},
    {"mounts", YAML_LIST, mount_listed}, {"write_files", YAML_LIST, write_listed_file},
    {"files", YAML_MAP, write_named_file}, {"runcmd", YAML_LIST, run_listed},
    {"run", YAML_LIST, run_request}, {"phone_home", 0, phone_home},
};

static char *parse(const char *name, const struct buffer *text, struct yaml **root)
{
    const char *problem;
    int line;
    if (!(*root = yaml_parse(text->data ?: "", &line, &problem)))
        return text_print("%s:%d: %s", name, line, problem);
    bool sound = ((*root)->kind == YAML_MAP || !(*root)->kind) && strlen(text->data ?: "") == text->size;
    return sound && !after(text->data ?: "", "#!") && !after(text->data ?: "", "#include")
               ? NULL : text_print("%s is not `key: value` lines in UTF-8; write it as #cloud-config", name);
}

char *cloud_init(void)
{
    struct buffer user_text = {0}, meta_text = {0};
    struct yaml *user, *meta;
    if (!seed_read(&user_text, &meta_text))
        return NULL;
    char *problem = parse("meta-data", &meta_text, &meta) ?: parse("user-data", &user_text, &user);
    if (problem)
        return problem;
    instance_id = FIELD(meta, "instance-id") ?: "";
    if (FIELD(meta, "local-hostname") && set_hostname(yaml_find(meta, "local-hostname")))
        return duplicate("meta-data: give a local-hostname of at most 64 characters");
    for (const struct yaml *node = user->first; node; node = node->next) {
        size_t i = 0;
        while (i < COUNT(keys) && strcmp(keys[i].key, node->key))
            i++;
        if (i == COUNT(keys))
            dprintf(2, "osvhpc: user-data:%d: OSv has no use for %s, so it is ignored\n", node->line, node->key);
        else if (node->kind && keys[i].items && node->kind != keys[i].items)
            return WRONG(node, "%s must be %s", node->key, keys[i].items == YAML_MAP ? "`key: value` lines" : "a list");
    }
    for (size_t i = 0; i < COUNT(keys) && !problem; i++) {
        const struct yaml *node = yaml_find(user, keys[i].key);
        if (node && node->kind && !keys[i].items)
            problem = keys[i].handle(node);
        for (node = node && keys[i].items ? node->first : NULL; node && !problem; node = node->next)
            problem = keys[i].handle(node);
    }
    return problem;
}
