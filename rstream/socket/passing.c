#include "rstream/socket/passing.h"

#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <string.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/holders/stamp.h"
#include "rstream/socket/process.h"
#include "rstream/wait/service.h"

enum { REMEMBERED = 256 };

/* A message that carries descriptors. */
struct rights {
	int channel;
	const struct msghdr *message;
	bool peeked;
};

/* 0 when the kernel does not tell. */
static uint32_t ask_far_end(uint32_t inode, bool *lasting)
{
	struct {
		struct nlmsghdr header;
		struct unix_diag_req body;
	} request = {
		{ .nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST },
		{ .sdiag_family = AF_UNIX,
		  .udiag_ino = inode,
		  .udiag_show = UDIAG_SHOW_PEER,
		  .udiag_cookie = { ~0U, ~0U } },
	};
	struct {
		struct nlmsghdr header;
		struct unix_diag_msg body;
		struct nlattr attribute;
		uint32_t peer;
	} answer = { 0 };
	int diag = HIDDEN(sys(socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));

	if (diag >= 0 && sys(write, diag, &request, sizeof request) > 0)
		sys(read, diag, &answer, sizeof answer);
	hidden_close(&diag);
	if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || answer.attribute.nla_type != UNIX_DIAG_PEER)
		return 0;
	*lasting = answer.body.udiag_type != SOCK_DGRAM;
	return answer.peer;
}

/* The inode of the Unix socket that gets what is sent on the channel, or 0. */
static uint32_t far_end(int channel)
{
	static _Atomic uint64_t pairs[REMEMBERED];
	uint32_t inode = anchor_inode(channel);
	uint64_t pair = pairs[inode % REMEMBERED];
	bool lasting = false;

	if (pair >> 32 == inode)
		return (uint32_t)pair;

	uint32_t peer = ask_far_end(inode, &lasting);

	if (peer && lasting)
		pairs[inode % REMEMBERED] = (uint64_t)inode << 32 | peer;
	return peer;
}

/* A fork's cell counts those that use a socket, but not those that only hold it. */
static bool is_only_holder(struct stream *stream)
{
	return !stream_pin_of(stream) && !service_ban() && !guard.vforked && !stream->share.cell &&
	       !share_overdue(&stream->share) && !share_obstacle(&stream->share, stream->anchor.fd);
}

static void note_sent(int fd, const struct rights *rights)
{
	struct sock *sock = table_lock_sock(fd);

	if (!sock) {
		files_pin(fd, REASON_PASSED);
		return;
	}

	struct stream *stream = &sock->stream;
	uint32_t receiver = is_only_holder(stream) && !rights->message->msg_namelen ? far_end(rights->channel) : 0;

	stream_begin_pin(stream, REASON_PASSED);
	if (receiver && stamp_sent(fd, receiver, stream->anchor.connector))
		stream->share.went_to = receiver;
	stream_await_release(stream, NEVER);
	stream_unlock(stream);
}

static void note_received(int fd, const struct rights *rights)
{
	uint64_t sent = 0;

	if (!anchor_is_tcp(fd) || anchor_state(fd) == TCP_LISTEN)
		return;

	/* The stamp serves once: a copy that comes later, by any way, has been in other hands. */
	bool direct = stamp_read(fd, STAMP_SENT, &sent) && stamp_erase(fd) && !rights->peeked &&
		      sent / 2 == anchor_inode(rights->channel);
	struct sock *sock = files_add_socket(fd, direct && sent % 2);

	if (!sock)
		return;
	lock(&sock->stream.lock);
	if (direct)
		sock->stream.share.came_by = sent / 2;
	else
		stream_pin_new(&sock->stream, REASON_PASSED);
	unlock(&sock->stream.lock);
}

static void for_each_descriptor(const struct rights *rights, void (*act)(int, const struct rights *))
{
	struct msghdr *message = (struct msghdr *)rights->message;
	const char *end = (const char *)message->msg_control + message->msg_controllen;

	for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
		if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS ||
		    part->cmsg_len > (size_t)(end - (char *)part))
			continue;
		for (size_t at = CMSG_LEN(0); at + sizeof(int) <= part->cmsg_len; at += sizeof(int)) {
			int fd;

			memcpy(&fd, (char *)part + at, sizeof fd);
			act(fd, rights);
		}
	}
}

static bool may_carry_descriptors(const struct msghdr *message)
{
	return unlikely(message->msg_controllen) && message->msg_control && table_is_active();
}

static void on_sent(int fd, const struct rights *rights)
{
	if (!table_peek(fd))
		return;
	table_in_vfork_child();
	PROCESS_GUARDED(note_sent(fd, rights));
}

static void on_received(int fd, const struct rights *rights)
{
	if (!table_in_vfork_child())
		PROCESS_GUARDED(note_received(fd, rights));
}

void passing_note_send(int channel, const struct msghdr *message)
{
	if (may_carry_descriptors(message))
		for_each_descriptor(&(struct rights){ channel, message, false }, on_sent);
}

void passing_note_receipt(int channel, const struct msghdr *message, int flags)
{
	if (may_carry_descriptors(message))
		for_each_descriptor(&(struct rights){ channel, message, flags & MSG_PEEK }, on_received);
}
