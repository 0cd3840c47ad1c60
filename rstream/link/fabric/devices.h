/* The host's RDMA devices, as sysfs shows them. Service thread only. */
#pragma once

#include "rstream/base/common.h"

/* Most machines have none, and they are spared the loading of libfabric. */
bool devices_exist(void);
/*
 * Never 0. It changes when a device comes or goes, and when a port's state or its first addresses change. It may be two
 * seconds old, or more where reading it is slow.
 */
uint64_t devices_fingerprint(void);
