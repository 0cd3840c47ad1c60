/* Finding, and checking, the process at the other end of a connection within this network namespace. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/base/tuple.h"

enum { LOCAL_OVERFLOW_UID = 65534 };

struct local_name {
	struct sockaddr_un address;
	socklen_t length;
};

struct local_name local_process_name(uint64_t number);

/* Any thread, while the service is held: local_find_peer, as far as sock_diag can tell at once. */
bool local_ask_kernel(const struct tuple *tuple, uint32_t *uid, uint64_t *inode);

/* The rest is for the service thread. 0 or a negative errno. */
int local_open(void);
void local_close(void);
void local_forget(void);
/* The usual window, and the largest that this host could replay. */
uint32_t local_window(void);
uint32_t local_largest_window(void);

/*
 * Whether the peer's socket is, or may be, in this namespace. Its inode is 0 until it has been accepted and seen.
 * `since` is a time at which the connection was open.
 */
bool local_find_peer(const struct tuple *tuple, uint64_t since, uint32_t *uid, uint64_t *inode);
/* Why it was not found, if that is not for being on another host. */
enum reason local_why_unseen(const struct tuple *tuple);
/* Whether a process of this user may speak for a socket of that one. */
bool local_may_speak(uint32_t uid, uint32_t socket_uid);
/* Whether it may if it brings a witness (witness.h), because this user namespace numbers neither. */
bool local_needs_witness(uint32_t uid, uint32_t socket_uid);
/* The number that the end which knocked has chosen. No other channel has it while that end is open. */
bool local_channel_name(int fd, bool knocked, uint32_t *name);

/* Each returns a hidden descriptor or a negative errno. */
int local_listen(const struct tuple *tuple, bool connector);
int local_knock(const struct tuple *tuple, bool connector, struct ucred *who);
int local_accept(int listener, struct ucred *who);
