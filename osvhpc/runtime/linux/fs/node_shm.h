/* Memory that the built-in guest shares with its node's other guests. */
#pragma once

#include "routes.h"

void node_shm_install(void); /* while the initramfs is still the root */
void node_shm_offer(const struct request *request); /* to the rank that REQUEST starts, if it asks */
