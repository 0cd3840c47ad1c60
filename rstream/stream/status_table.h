/* This process's side of the status table (rstream/base/status.h). */
#pragma once

#include "rstream/base/status.h"

/* Stands in when a stream has no row, so that the data path needs no test. */
extern struct status_row status_table_nowhere;

struct status_row *status_table_get(uint64_t inode);
void status_table_put(struct status_row **row);
/* Gives up the table's descriptor; the rows stay valid, unseen. */
void status_table_hide(void);
/* The same for good, leaving the mark by which `fabsock status` knows of a seccomp filter. */
void status_table_fall_silent(void);
void status_table_forget(void);
