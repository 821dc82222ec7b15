/* An image's boot script: pairs of a step and its text. It lies in the image for a guest that
 * boots without osvhpc; otherwise it comes over REST. docs/images.md lists the steps. */
#include "init/boot_script.h"

#include <stdio.h>
#include <unistd.h>

#include "fs/local/local.h"

#define SCRIPT_FORMAT "1"

struct script {
    struct parameter *steps;
    size_t count;
    char **words;
    struct command **waited, *last;
    size_t waited_count;
    bool serves;
};

bool boot_user_is_fixed;
static char **overridden;

void boot_override(const char *name, const char *value)
{
    words_add(&overridden, name);
    setenv(name, value, 1);
}

static bool is_overridden(const char *entry)
{
    for (char **name = overridden; name && *name; name++)
        if (after(entry, *name) && entry[strlen(*name)] == '=')
            return true;
    return false;
}

char **boot_environment(char **env)
{
    char **result = NULL;
    words_add(&result, NULL);
    for (char **entry = env; *entry; entry++)
        if (!is_overridden(*entry))
            words_add(&result, *entry);
    for (char **entry = environ; *entry; entry++)
        if (is_overridden(*entry))
            words_add(&result, *entry);
    http_free_list(env);
    return result;
}

void make_folders(const char *path)
{
    char *copy = text_print("%s/", path);
    for (char *slash = copy; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(copy, 0755);
    }
    free(copy);
}

static void set_variable(const char *text, bool replacing)
{
    char *name = duplicate(text), *value = name;
    strsep(&value, "=");
    if (value && !is_overridden(text))
        setenv(name, value, replacing);
    free(name);
}

static char *redirect(const char *text)
{
    const char *path = after(text, ">>") ?: text;
    int fd = open(path, O_WRONLY | O_CREAT | (path == text ? O_TRUNC : O_APPEND), 0644);
    if (fd < 0)
        return text_print("cannot write %s: %s", path, strerror(errno));
    fflush(NULL);
    dup2(fd, 1), dup2(fd, 2), close(fd);
    return NULL;
}

static void run(struct script *script, const char *ending)
{
    if (!script->words)
        return;
    struct command *command = command_start(script->words, !strcmp(ending, "!"));
    script->words = NULL;
    if (!strcmp(ending, "&!"))
        return;
    script->waited = resize(script->waited, (script->waited_count + 1) * sizeof *script->waited);
    script->last = script->waited[script->waited_count++] = command;
    if (strcmp(ending, "&"))
        command_wait(command);
}

/* The words are a URL, or what fstab has for a source and its options. */
static char *mount_export(struct script *script, const char *folder)
{
    char **words = script->words;
    if (!words)
        return duplicate("a mount has no address");
    char *problem = words[1] ? nfs_attach_as_fstab(words[0], folder, words[1]) : nfs_attach(words[0], folder);
    script->words = NULL;
    http_free_list(words);
    return problem;
}

static char *take_step(struct script *script, const char *step, const char *text)
{
    uint64_t ids[2];
    if (!*step || (!strcmp(step, "format") && !strcmp(text, SCRIPT_FORMAT))) /* or an empty query */
        return NULL;
    if (!strcmp(step, "user") && parse_numbers(text, ids, 2))
        boot_uid = ids[0], boot_gid = ids[1], boot_user_is_fixed = true;
    else if (!strcmp(step, "env") || !strcmp(step, "default"))
        set_variable(text, !strcmp(step, "env"));
    else if (!strcmp(step, "word"))
        words_add(&script->words, text);
    else if (!strcmp(step, "expand"))
        words_expand(&script->words, text);
    else if (!strcmp(step, "run"))
        run(script, text);
    else if (!strcmp(step, "rest"))
        rest_server_start(), script->serves = true;
    else if (!strcmp(step, "cwd"))
        return chdir(text) ? text_print("cannot enter %s: %s", text, strerror(errno)) : NULL;
    else if (!strcmp(step, "redirect"))
        return redirect(text);
    else if (!strcmp(step, "mount"))
        return mount_export(script, text);
    else if (!strcmp(step, "cloud-init"))
        return cloud_init();
    else
        return text_print("the image does not know the step %s %s; compose it again", step, text);
    return NULL;
}

static char *take_steps(struct script *script)
{
    char *problem = NULL;
    for (size_t i = 0; i < script->count && !problem; i++)
        problem = take_step(script, script->steps[i].name, script->steps[i].value);
    return problem;
}

static _Noreturn void *run_to_end(void *argument)
{
    struct script *script = argument;
    char *problem = take_steps(script);
    if (problem) {
        dprintf(2, "osvhpc: %s\n", problem);
        guest_end(FAILED);
    }
    for (size_t i = 0; i < script->waited_count; i++)
        command_wait(script->waited[i]);
    while (script->serves && !script->last)
        sleep(3600);
    guest_end(script->last ? command_wait(script->last) : 0);
}

static void add_step(struct script *script, const char *step, const char *text)
{
    script->steps = resize(script->steps, (script->count + 1) * sizeof *script->steps);
    script->steps[script->count++] = (struct parameter){duplicate(step), duplicate(text)};
}

static bool read_steps(struct script *script, const char *path)
{
    struct buffer file = {0};
    if (!buffer_read_file(&file, path))
        return false;
    for (size_t at = 0; at < file.size && at + strlen(file.data + at) + 1 < file.size;) {
        const char *step = file.data + at, *text = strchr(step, 0) + 1;
        add_step(script, step, text);
        at = strchr(text, 0) + 1 - file.data;
    }
    buffer_free(&file);
    return true;
}

void boot_standalone(void)
{
    struct script script = {0};
    if (!read_steps(&script, BOOT_SCRIPT))
        die("cannot read %s", BOOT_SCRIPT);
    run_to_end(&script);
}

char *boot_run_set(const char *path)
{
    struct script script = {0};
    char *steps = text_print(BOOT_SETS "%s", path);
    char *problem = read_steps(&script, steps) ? take_steps(&script) : text_print("%s is not a set of this image", path);
    for (size_t i = 0; i < script.waited_count; i++)
        command_wait(script.waited[i]);
    int status = script.last ? command_wait(script.last) : 0;
    for (size_t i = 0; i < script.count; i++)
        free((char *)script.steps[i].name), free((char *)script.steps[i].value);
    free(script.steps), free(script.waited), free(steps);
    return problem ?: status ? text_print("%s ended with status %d", path, status) : NULL;
}

static void set_up(const struct request *request, struct response *response)
{
    char *problem = take_steps(&(struct script){.steps = request->parameters, .count = request->parameter_count});
    buffer_print(&response->body, "{\"problem\": ");
    problem ? json_string(&response->body, problem) : buffer_print(&response->body, "null");
    buffer_print(&response->body, "}");
    free(problem);
}

static void start_script(const struct request *request, struct response *response)
{
    uint64_t port;
    if (!http_number(request, "port", &port) || !streams_start(port)) {
        http_fail(response, 409, "that port does not exist or is in use");
        return;
    }
    struct script *script = allocate(sizeof *script);
    for (const struct parameter *each = request->parameters; each < request->parameters + request->parameter_count; each++)
        if (strcmp(each->name, "port"))
            add_step(script, each->name, each->value);
    start_thread(run_to_end, script, -1);
}

const struct route image_routes[] = {
    {"POST", "/image/setup", set_up},
    {"POST", "/image/run", start_script},
    {0},
};
