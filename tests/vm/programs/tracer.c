/* Runs its arguments. It imports ptrace, so `check` sends it to a Linux guest. */
#include <sys/ptrace.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    return argc > 1 ? execvp(argv[1], argv + 1) : ptrace(PTRACE_TRACEME, 0, 0, 0);
}
