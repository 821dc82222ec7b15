/* Returns its argument from main, with output still in stdout's buffer. */
#include <stdio.h>

int main(int argc, char **argv)
{
    printf("%d words", argc);
    return *argv[1] - '0';
}
