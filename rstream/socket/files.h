/* Enters sockets and epoll sets in the table, and takes them out. Called inside the guard, with no lock. */
#pragma once

#include "rstream/socket/table.h"

extern unsigned files_placeholders; /* how many are in the table; under table_lock */
extern _Atomic unsigned files_borrowed; /* sockets that came by exec, and whose close the ledger waits for */

struct sock *files_add_socket(int fd, bool connector);
void files_add_set(int fd);
void files_duplicate(int fd, int copy);
/*
 * Before the descriptor is closed or replaced. Where a call must not reach the anchor meanwhile, the entry becomes a
 * placeholder: a locked stand-in at which other threads wait. Returns it or NULL, for files_end_change after the
 * kernel's call.
 */
struct sock *files_begin_change(int fd);
void files_end_change(int fd, struct sock *placeholder);
/* Both at once, for a descriptor whose socket is on the kernel. */
void files_remove(int fd);
/* When it turns out to have been closed past our sight: the number is another file's by now. */
void files_remove_stale(int fd);
/* Puts a socket, or the sockets in a set, on the kernel for good. */
void files_pin(int fd, enum reason reason);
void files_forget_pools(void);
void files_free_socket(struct stream *stream);
