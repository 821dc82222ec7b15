/* OSv cannot mount ISO 9660, so the two files of a NoCloud disk are read from its sectors. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "init/boot_script.h"

#define SECTOR 2048
#define FIRST_DESCRIPTOR 16
#define LARGEST_FILE (16 << 20)
#define MOST_DISKS 16
enum { PRIMARY = 1, JOLIET = 2, LABEL_AT = 40, ROOT_AT = 156 };
enum { EXTENT_AT = 2, SIZE_AT = 10, FLAGS_AT = 25, NAME_SIZE_AT = 32, NAME_AT = 33 };
enum { IS_FOLDER = 2 };

static uint32_t number_at(const uint8_t *data)
{
    return data[0] | data[1] << 8 | data[2] << 16 | (uint32_t)data[3] << 24;
}

static bool read_sector(int disk, uint64_t number, uint8_t sector[SECTOR])
{
    return pread(disk, sector, SECTOR, number * SECTOR) == SECTOR;
}

static void read_file(int disk, const uint8_t *record, struct buffer *out)
{
    uint8_t sector[SECTOR];
    uint32_t size = number_at(record + SIZE_AT);
    buffer_free(out);
    while (out->size < size) {
        if (size > LARGEST_FILE || !read_sector(disk, number_at(record + EXTENT_AT) + out->size / SECTOR, sector))
            die("the cidata disk is cut off, or has a file above %d MiB", LARGEST_FILE >> 20);
        buffer_add(out, sector, LESSER(SECTOR, size - out->size));
    }
}

/* Rock Ridge's name if there is one, else the record's own, less its version and a last dot. */
static void name_of(const uint8_t *record, bool wide, char name[256])
{
    unsigned size = record[NAME_SIZE_AT], count = 0;
    for (unsigned at = wide; at < size; at += 1 + wide)
        name[count++] = record[NAME_AT + at];
    name[count] = 0;
    count = strcspn(name, ";");
    name[count - (count && name[count - 1] == '.')] = 0;
    for (unsigned at = NAME_AT + (size | 1); at + 5 <= *record && record[at + 2] >= 4; at += record[at + 2])
        if (!memcmp(record + at, "NM", 2) && record[at + 2] >= 5 && at + record[at + 2] <= *record)
            snprintf(name, 256, "%.*s", record[at + 2] - 5, record + at + 5);
}

static void search(int disk, const uint8_t *descriptor, struct buffer *user_data, struct buffer *meta_data)
{
    struct buffer folder = {0};
    char name[256];
    read_file(disk, descriptor + ROOT_AT, &folder);
    for (size_t at = 0; at + NAME_AT < folder.size;) {
        const uint8_t *record = (uint8_t *)folder.data + at;
        if (*record < NAME_AT + record[NAME_SIZE_AT] || at + *record > folder.size) {
            at += SECTOR - at % SECTOR;
            continue;
        }
        at += *record;
        if (record[FLAGS_AT] & IS_FOLDER)
            continue;
        name_of(record, *descriptor == JOLIET, name);
        if (!strcasecmp(name, "user-data") || !strcmp(name, "USER_DAT") || !strcmp(name, "USER_DATA"))
            read_file(disk, record, user_data);
        if (!strcasecmp(name, "meta-data") || !strcmp(name, "META_DAT") || !strcmp(name, "META_DATA"))
            read_file(disk, record, meta_data);
    }
    buffer_free(&folder);
}

bool seed_read(struct buffer *user_data, struct buffer *meta_data)
{
    uint8_t sector[SECTOR];
    char path[32];
    bool found = false;
    for (int index = 1; index < MOST_DISKS && !found; index++) {
        snprintf(path, sizeof path, "/dev/vblk%d", index);
        int disk = open(path, O_RDONLY);
        if (disk < 0)
            break;
        for (int at = FIRST_DESCRIPTOR; read_sector(disk, at, sector) && !memcmp(sector + 1, "CD001", 5); at++) {
            if (*sector == PRIMARY)
                found = !strncasecmp((char *)sector + LABEL_AT, "cidata", 6) && sector[LABEL_AT + 6] <= ' ';
            if (found && (*sector == PRIMARY || *sector == JOLIET))
                search(disk, sector, user_data, meta_data);
        }
        close(disk);
    }
    return found;
}
