/* Finding, and checking, the process at the other end of a connection within this network namespace. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"

struct local_name {
	struct sockaddr_un address;
	socklen_t length;
};

struct local_name local_process_name(uint64_t number);

/* The rest is for the service thread. */
int local_open(void);
void local_close(void);
void local_forget(void);
uint32_t local_window(void);

/* Whether the peer's socket is in this namespace. Its inode is 0 until it has been accepted. */
bool local_find_peer(const struct tuple *tuple, uint32_t *uid, uint64_t *inode);
/* Whether a process of this user may speak for a socket of that one. */
bool local_may_speak(uint32_t uid, uint32_t socket_uid);

/* Each returns a hidden descriptor or a negative errno. */
int local_listen(const struct tuple *tuple, bool connector);
int local_knock(const struct tuple *tuple, bool connector, struct ucred *who);
int local_accept(int listener, struct ucred *who);
