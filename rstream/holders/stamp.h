/*
 * Words that travel with a socket wherever its descriptor goes. They are kept in the time stamps of its inode, which
 * the kernel never sets for a socket. Every holder can read them, and only the socket's user or root can write them.
 */
#pragma once

#include "rstream/base/common.h"

/* Processes with other versions of the library read these: only append. */
enum stamp_kind {
	STAMP_NONE,
	STAMP_LENT, /* the id of the lender's ledger */
	STAMP_SENT, /* twice the inode of the Unix socket that is to receive it, and 1 more if it connected */
	STAMP_RELEASED, /* that inode, once the sender has closed its last copy */
};

/* A socket has room for one stamp of the first two kinds, and one of the last. */
bool stamp_lent(int fd, int ledger);
/* Also erases an earlier release. */
bool stamp_sent(int fd, uint32_t receiver, bool connector);
bool stamp_released(int fd, uint32_t receiver);
/* Erases the stamp of the first two kinds. */
bool stamp_erase(int fd);
/* False unless the socket has a stamp of this kind. */
bool stamp_read(int fd, enum stamp_kind kind, uint64_t *value);
