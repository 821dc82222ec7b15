/* Fills some memory. Each time that the file "change" appears, it changes every tenth page of it,
 * and removes that file. It ends once there is a file "over". */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define WORDS_IN_PAGE 512

int main(int argc, char **argv)
{
    size_t words = atol(argv[argc - 1]) << 17; /* from MiB */
    volatile size_t *memory = malloc(words * sizeof *memory);
    for (size_t i = 0; i < words; i++)
        memory[i] = i * 0x9e3779b97f4a7c15;
    for (puts("filled"); !fflush(stdout) && access("over", F_OK); usleep(50000)) {
        if (unlink("change"))
            continue;
        for (size_t i = 0; i < words; i += 10 * WORDS_IN_PAGE)
            memory[i]++;
        puts("changed");
    }
    return 0;
}
