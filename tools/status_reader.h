/* Reads a process's status table and record, in which nothing can be trusted. Both return 0 or -EPROTO. */
#pragma once

#include "tools/process.h"

int status_read_table(struct process *process, int fd);
/* Looks for it between two addresses of /proc/PID/mem. What a table has told is kept. */
int status_read_record(struct process *process, int memory, uint64_t start, uint64_t end);
