/* Says that it has started. Then it computes, or with an argument sleeps, until it is ended. */
#include <unistd.h>

int main(int argc, char **argv)
{
    (void)argv;
    if (write(STDOUT_FILENO, "\n", 1) != 1)
        return 1;
    for (volatile unsigned long count = 0;; count++)
        if (argc > 1)
            sleep(3600);
}
