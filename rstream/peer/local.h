/* Finding, and checking, the process at the other end of a connection within this network namespace. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "rstream/base/loop.h"
#include "rstream/base/reason.h"
#include "rstream/base/tuple.h"

struct local_name {
	struct sockaddr_un address;
	socklen_t length;
};

struct local_name local_process_name(uint64_t number);

/* One of our own sockets. */
struct local_socket {
	int fd;
	uint64_t inode;
	const struct tuple *tuple;
};

/* Any thread, while the service is held: local_check_home and local_find_peer, as far as sock_diag can tell at once. */
bool local_ask_kernel(const struct local_socket *ours, uint32_t *uid, uint64_t *inode);

/* The rest is for the service thread. 0 or a negative errno. */
int local_open(void);
void local_close(void);
void local_forget(void);
/* The usual window, and the largest that this host could replay. */
uint32_t local_window(void);
uint32_t local_largest_window(void);

/*
 * Whether our socket is in the network namespace in which we ask and listen: in any other, its addresses may name
 * another connection. REASON_UPGRADING when that is not known yet. `since` is a time at which the connection was open.
 */
enum reason local_check_home(const struct local_socket *ours, uint64_t since);
/* Whether the peer's socket is, or may be, in this namespace. Its inode is 0 until it has been accepted and seen. */
bool local_find_peer(const struct tuple *tuple, uint64_t since, uint32_t *uid, uint64_t *inode);
/* Why it was not found, if that is not for being on another host. */
enum reason local_why_unseen(const struct tuple *tuple);
/* Whether a process of this user is heard about a socket of that one. It must still prove that it holds it. */
bool local_may_speak(uint32_t uid, uint32_t socket_uid);
/* The 31 bits that the end which knocked has chosen. No other channel has them while that end is open. */
bool local_channel_name(int fd, bool knocked, uint32_t *name);

/* Each returns a hidden descriptor or a negative errno. */
int local_listen(const struct tuple *tuple, bool connector);
int local_knock(const struct tuple *tuple, bool connector, struct ucred *who);
int local_accept(int listener, struct ucred *who);
/* Closes an accepted call, with a last word. */
void local_turn_away(int *fd);
/* loop_drop for a listener, whose waiting calls are turned away. */
void local_drop_listener(int *listener, struct source *source);
