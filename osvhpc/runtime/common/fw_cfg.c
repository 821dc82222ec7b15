/* The job's secret comes as a firmware file: a command line would show in the host's process list. */
#include <string.h>
#include <sys/io.h>

#include "system.h"
#include "util.h"

#define FIRMWARE_SIGNATURE 0
#define FIRMWARE_DIRECTORY 0x19
#define SECRET_NAME "opt/osvhpc/secret"

static void read_firmware(void *to, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)to)[i] = inb(FIRMWARE_DATA);
}

char *firmware_secret_if_any(void)
{
    struct { uint32_t size; uint16_t select, reserved; char name[56]; } entry;
    uint32_t count;
    outw(FIRMWARE_SIGNATURE, FIRMWARE_SELECT);
    read_firmware(&count, sizeof count);
    if (memcmp(&count, "QEMU", sizeof count))
        return NULL;
    outw(FIRMWARE_DIRECTORY, FIRMWARE_SELECT);
    read_firmware(&count, sizeof count);
    for (count = __builtin_bswap32(count); count--;) {
        read_firmware(&entry, sizeof entry);
        if (strcmp(entry.name, SECRET_NAME))
            continue;
        char *secret = allocate(__builtin_bswap32(entry.size) + 1);
        outw(__builtin_bswap16(entry.select), FIRMWARE_SELECT);
        read_firmware(secret, __builtin_bswap32(entry.size));
        return secret;
    }
    return NULL;
}

char *firmware_secret(void)
{
    char *secret = firmware_secret_if_any();
    if (!secret)
        die("the guest was given no secret");
    return secret;
}
