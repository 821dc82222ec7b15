/* What the common code needs from the kernel that it runs on, and from QEMU. */
#pragma once

#include "wire.h"

#define FIRMWARE_SELECT 0x510
#define FIRMWARE_DATA 0x511

extern const char system_name[], system_vendor[];
const char *system_version(void);
const char *system_command_line(void);
void system_power_off(void);

char *firmware_secret_if_any(void);
char *firmware_secret(void);
