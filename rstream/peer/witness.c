#include "rstream/peer/witness.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/peer/local.h"
#include "rstream/peer/peer.h"

/* From 127.250.0.0 on, where no program listens by chance, each family and side has a /16. */
enum { WITNESS_NETWORK = 0x7ffa0000, WITNESS_PORTS = 0x8000 };

/* Where the witness of that side of the channel listens. */
static bool locate_witness(const struct peer *peer, int side, unsigned family, struct tuple *witness)
{
	uint32_t name;

	if (peer_is_remote(peer) || !local_channel_name(peer->channel.fd, peer->side == 0, &name))
		return false;
	*witness = (struct tuple){
		.local.s6_addr32 = { 0, 0, htonl(0xffff),
				     htonl(WITNESS_NETWORK + ((2 * family + side) << 16) + (name >> 16)) },
		.peer.s6_addr32[2] = family == LISTING_IPV4 ? htonl(0xffff) : 0,
		.local_port = WITNESS_PORTS | name,
	};
	return true;
}

static long bind_witness(int fd, unsigned family, const struct tuple *witness)
{
	uint16_t port = htons(witness->local_port);
	struct sockaddr_in narrow = { AF_INET, port, .sin_addr.s_addr = witness->local.s6_addr32[3] };
	struct sockaddr_in6 wide = { AF_INET6, port, .sin6_addr = witness->local };

	sys(setsockopt, fd, IPPROTO_IP, IP_FREEBIND, &(int){ 1 }, sizeof(int));
	if (family == LISTING_IPV4)
		return sys(bind, fd, &narrow, sizeof narrow);
	sys(setsockopt, fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int));
	return sys(bind, fd, &wide, sizeof wide);
}

static bool call_witness(struct peer *peer, unsigned family)
{
	struct tuple witness;

	if (peer->testimony.witnesses[family].standing)
		return true;
	if (!locate_witness(peer, peer->side, family, &witness))
		return false;

	int fd = HIDDEN(sys(socket, family == LISTING_IPV4 ? AF_INET : AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));

	if (fd < 0 || bind_witness(fd, family, &witness) || sys(listen, fd, 0)) {
		hidden_close(&fd);
		return false;
	}
	peer->testimony.witnesses[family].fd = fd;
	return peer->testimony.witnesses[family].standing = true;
}

static void testify(struct peer *peer, unsigned family)
{
	int view = call_witness(peer, family) ? listing_open(family) : -1;

	if (view >= 0)
		peer_send_with(peer, &(struct message){ .type = MESSAGE_PROOF, .number = family, .bytes = { 0 } },
			       view);
	hidden_close(&view);
}

/* Each network namespace's file has an inode of its own. The files that a process can fill itself may seek to an end.
 */
static bool is_genuine(int view, unsigned family)
{
	struct stat theirs, ours;
	struct statfs system;
	char heading[4];

	return sys(fcntl, view, F_GET_SEALS) == -EINVAL && !sys(fstatfs, view, &system) &&
	       system.f_type == PROC_SUPER_MAGIC && !sys(fstat, view, &theirs) &&
	       !sys(newfstatat, AT_FDCWD, listing_path(family), &ours, 0) && theirs.st_ino == ours.st_ino &&
	       sys(lseek, view, 0, SEEK_END) == -EINVAL && sys(pread64, view, heading, sizeof heading, 0) > 0 &&
	       !memcmp(heading, "  sl", sizeof heading);
}

/* Keeps only the connections of the witness's user. The users that the view does not map all look like one. */
static void keep_vouched(struct listing *view, const struct tuple *address)
{
	const struct listed_socket *witness = listing_find(view, address);
	size_t kept = 0;

	if (witness && witness->state == TCP_LISTEN && witness->uid != LOCAL_OVERFLOW_UID)
		for (uint32_t i = 0, uid = witness->uid; i < view->count; i++)
			if (view->sockets[i].uid == uid && view->sockets[i].state == TCP_ESTABLISHED &&
			    view->sockets[i].inode)
				view->sockets[kept++] = view->sockets[i];
	view->count = kept;
}

static void examine(struct peer *peer, unsigned family, int fd)
{
	struct listing *view = &peer->testimony.views[family];
	struct tuple witness;

	if (view->read_at >= peer->testimony.asked_at || !listing_is_rested(view) ||
	    !locate_witness(peer, !peer->side, family, &witness) || !is_genuine(fd, family))
		return;
	listing_read(view, fd);
	keep_vouched(view, &witness);
}

void witness_hear(struct peer *peer, const struct message *message, int fd)
{
	if (message->number >= LISTING_FAMILIES)
		return;
	if (message->type == MESSAGE_CHALLENGE)
		testify(peer, message->number);
	else
		examine(peer, message->number, fd);
}

static void challenge(struct peer *peer)
{
	struct testimony *testimony = &peer->testimony;
	uint64_t now = clock_now();

	if (now < testimony->asked_at + MILLISECOND || !peer_is_clear(peer))
		return;
	testimony->asked_at = now;
	for (unsigned family = 0; family < LISTING_FAMILIES; family++)
		if (listing_is_rested(&testimony->views[family]))
			peer_send(peer,
				  &(struct message){ .type = MESSAGE_CHALLENGE, .number = family, .bytes = { 0 } });
}

bool witness_vouches(struct peer *peer, const struct tuple *tuple, uint64_t since)
{
	struct tuple other_end = tuple_reversed(tuple);

	for (unsigned family = 0; family < LISTING_FAMILIES; family++) {
		const struct listing *view = &peer->testimony.views[family];

		if (view->read_at >= since && listing_find(view, &other_end))
			return true;
	}
	challenge(peer);
	return false;
}

void witness_dismiss(struct testimony *testimony)
{
	for (unsigned family = 0; family < LISTING_FAMILIES; family++) {
		if (testimony->witnesses[family].standing)
			hidden_close(&testimony->witnesses[family].fd);
		listing_free(&testimony->views[family]);
	}
	*testimony = (struct testimony){ 0 };
}
