/* Control messages on the same host, for peers that tests drive by hand. */
#pragma once

#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "rstream/base/anchor.h"
#include "rstream/protocol/message.h"

union wire_control {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

/* Makes the message one about the connection of which the sender has this end. */
static inline void wire_name(struct message *message, int anchor)
{
	struct tuple tuple = { 0 };

	anchor_identify(anchor, &tuple);
	memcpy(message->local, &tuple.local, sizeof message->local);
	memcpy(message->peer, &tuple.peer, sizeof message->peer);
	message->local_port = tuple.local_port;
	message->peer_port = tuple.peer_port;
	message->inode = anchor_inode(anchor);
}

/* Puts a socket into a set of proofs. */
static inline bool wire_show(int set, int socket, uint64_t token)
{
	return !epoll_ctl(set, EPOLL_CTL_ADD, socket, &(struct epoll_event){ .data.u64 = token });
}

/* Sends a descriptor with it, unless that is negative. */
static inline bool wire_send(int channel, const struct message *message, size_t length, int fd)
{
	union wire_control control = { .header = { CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec part = { (void *)message, length };
	struct msghdr header = { .msg_iov = &part,
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = fd < 0 ? 0 : sizeof control };

	memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
	return sendmsg(channel, &header, MSG_NOSIGNAL) == (ssize_t)length;
}

/* Never waits. *fd is -1 unless a descriptor came. */
static inline ssize_t wire_receive(int channel, struct message *message, int *fd)
{
	union wire_control control = { 0 };
	struct iovec part = { message, sizeof *message };
	struct msghdr header = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control
	};
	ssize_t length = recvmsg(channel, &header, MSG_DONTWAIT);

	*fd = -1;
	if (length > 0 && control.header.cmsg_type == SCM_RIGHTS)
		memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
	return length;
}
