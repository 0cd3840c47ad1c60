#include "sockets_prov/sockets.h"

#include "util/base/socket.h"

#include <errno.h>
#include <stdlib.h>

enum { READ_ROUNDS = 64 };

struct udp_mailbox {
	struct transport_mailbox mailbox;
	struct sockets_network *network;
	struct fd_watch watch;
};

static void ready(struct fd_watch *watch, uint32_t events)
{
	struct udp_mailbox *udp = owner_of(watch, struct udp_mailbox, watch);

	(void)events;
	for (int i = 0; i < READ_ROUNDS; i++) {
		union inet_address given, peer;
		socklen_t size = sizeof(given);
		ssize_t length = recvfrom(watch->fd, udp->network->staging, STAGING_SIZE, 0, &given.any, &size);

		if (length < 0)
			return;
		if (address_import(&peer, &given, size))
			udp->mailbox.received(&udp->mailbox, &peer, udp->network->staging, length);
	}
}

static int send_datagram(struct transport_mailbox *mailbox, const union inet_address *peer, const struct iovec *parts,
			 unsigned count)
{
	struct udp_mailbox *udp = owner_of(mailbox, struct udp_mailbox, mailbox);
	struct msghdr message = { .msg_name = (void *)peer,
				  .msg_namelen = address_length(peer),
				  .msg_iov = (struct iovec *)parts,
				  .msg_iovlen = count };

	/* EPERM is a firewall dropping the datagram, which is a loss like any other. */
	if (sendmsg(udp->watch.fd, &message, MSG_NOSIGNAL) >= 0 || errno == EPERM)
		return 0;
	return errno == ENOBUFS || errno == EINTR ? -EAGAIN : -errno;
}

static void close_mailbox(struct transport_mailbox *mailbox)
{
	struct udp_mailbox *udp = owner_of(mailbox, struct udp_mailbox, mailbox);

	loop_close_watch(udp->network->network.loop, &udp->watch);
	free(udp);
}

int udp_open_mailbox(struct transport_network *network, const union inet_address *local,
		     struct transport_mailbox **result)
{
	struct udp_mailbox *udp = calloc(1, sizeof(*udp));
	int error;

	if (!udp)
		return -ENOMEM;
	udp->mailbox = (struct transport_mailbox){ .local = *local, .send = send_datagram, .close = close_mailbox };
	udp->network = sockets_network_of(network);
	udp->watch = (struct fd_watch){ .ready = ready, .guessable = true };
	error = socket_watch_datagrams(network->loop, &udp->watch, &udp->mailbox.local);
	if (error) {
		free(udp);
		return error;
	}
	*result = &udp->mailbox;
	return 0;
}
