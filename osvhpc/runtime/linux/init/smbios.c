/* The job's secret, which QEMU puts among the SMBIOS tables as an OEM string. A command line would
 * show it in the host's process list. Every kernel shows these tables to root, with no module. */
#include "guest.h"

#define TABLES "/sys/firmware/dmi/tables/DMI"
#define OEM_STRINGS 11
/* The length is fixed because QEMU before 10.0 may append stray bytes to the string. */
#define SECRET_LENGTH 48

/* A structure has its type, its length and other fields, and then strings up to a double NUL. */
static char *find_secret(const char *next, const char *end)
{
    while (end - next >= 4 && end - next > (uint8_t)next[1]) {
        const char *strings = next + (uint8_t)next[1];
        if (next[0] == OEM_STRINGS && strlen(strings) >= SECRET_LENGTH)
            return strndup(strings, SECRET_LENGTH);
        const char *last = memmem(strings, end - strings, "\0", 2);
        next = last ? last + 2 : end;
    }
    return NULL;
}

char *secret_read(void)
{
    struct buffer tables = {0};
    if (!buffer_read_file(&tables, TABLES))
        die("cannot read %s: %s; the guest's kernel needs CONFIG_DMI", TABLES, strerror(errno));
    char *secret = find_secret(tables.data, tables.data + tables.size);
    buffer_free(&tables);
    if (!secret)
        die("the guest was given no secret");
    return secret;
}
