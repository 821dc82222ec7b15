/* Built for OSv's own loader. Each pair of arguments is one thing to do. */
#include "check.h"

#include <dirent.h>

static void show_content(const char *path)
{
    FILE *file = fopen(path, "r");
    unsigned long size = 0, sum = 0;
    for (int byte; file && (byte = getc(file)) != EOF; size++)
        sum = sum * 31 + byte;
    printf("%s: %s %lu %lx\n", path, file ? "file" : "unreadable", size, sum);
    if (file)
        fclose(file);
}

static void show_tree(const char *folder)
{
    struct dirent **entries;
    for (int i = 0, count = scandir(folder, &entries, NULL, alphasort); i < count; i++) {
        char path[4096];
        struct stat status;
        if (!strcmp(entries[i]->d_name, ".") || !strcmp(entries[i]->d_name, ".."))
            continue;
        snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        lstat(path, &status);
        printf("%s: type %o\n", path, status.st_mode & S_IFMT);
        if (S_ISDIR(status.st_mode))
            show_tree(path);
        else if (stat(path, &status) || !S_ISDIR(status.st_mode))
            show_content(path);
    }
}

int main(int count, char **words)
{
    char text[4096] = "";
    for (char **argv = words; argv + 2 < words + count; argv += 2) {
        CASE("say") puts(argv[2]);
        CASE("warn") fprintf(stderr, "%s\n", argv[2]);
        CASE("env") puts(getenv(argv[2]) ?: "unset");
        CASE("host") gethostname(text, sizeof text), printf("%s%s\n", text, argv[2]);
        CASE("tree") show_tree(argv[2]);
        CASE("exit") exit(atoi(argv[2]));
        CASE("return") return atoi(argv[2]);
        CASE("cat") {
            FILE *file = strcmp(argv[2], "-") ? fopen(argv[2], "r") : stdin;
            for (int byte; file && (byte = getc(file)) != EOF;)
                putchar(byte);
        }
        CASE("note") { /* adds the variable NOTE to a file */
            FILE *file = fopen(argv[2], "a");
            if (!file || fputs(getenv("NOTE") ?: "unset", file) < 0 || fclose(file))
                return perror(argv[2]), 1;
        }
    }
    return 0;
}
