/* Stays connected to a port on the host's loopback until it sees the file "go". */
#include "check.h"

#include <arpa/inet.h>

int main(int argc, char **argv)
{
    struct sockaddr_in server = {AF_INET, htons(atoi(argv[argc - 1])), {htonl(INADDR_LOOPBACK)}, {0}};
    if (connect(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&server, sizeof server))
        return 1;
    close(creat("connected", 0600));
    while (access("go", F_OK))
        usleep(20000);
}
