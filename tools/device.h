/* Names the network device that a connection uses, and the RDMA device on top of it. */
#pragma once

#include <sys/socket.h>

/* Prints a line such as "Device: eth0, driver mlx5_core, 100000 Mbit/s, MTU 9000; RDMA device mlx5_0". */
void device_print(const struct sockaddr_storage *local);
