/* Reads a process's status table and record, in which nothing can be trusted. The first two return 0 or -EPROTO. */
#pragma once

#include "tools/process.h"

int status_read_table(struct process *process, int fd);
/* Looks for it between two addresses of /proc/PID/mem. What a table has told is kept. */
int status_read_record(struct process *process, int memory, uint64_t start, uint64_t end);
/* Copies its family's table. False if it has none, or has ended or run another program since it was read. */
bool status_read_totals(const struct process *process, struct totals_table *copy);
