#include "sockets_prov/sockets.h"

#include "util/base/socket.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

enum { ACCEPT_ROUNDS = 64 };

/* Without descriptors the socket stays readable, and would keep every waiter awake. */
#define REST (50 * MILLISECOND)

struct tcp_listener {
	struct transport_listener listener;
	struct transport_network *network;
	struct fd_watch watch;
	struct loop_timer rest;
};

static void rest(struct tcp_listener *tcp)
{
	loop_watch(tcp->network->loop, &tcp->watch, 0);
	timer_start(tcp->network->loop, &tcp->rest, loop_now() + REST);
}

static void wake(struct loop_timer *timer)
{
	struct tcp_listener *tcp = owner_of(timer, struct tcp_listener, rest);

	if (loop_watch(tcp->network->loop, &tcp->watch, EPOLLIN))
		rest(tcp);
}

static bool accept_one(struct tcp_listener *tcp)
{
	union inet_address given, peer;
	socklen_t length = sizeof(given);
	int fd = accept4(tcp->watch.fd, &given.any, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
	struct transport_channel *channel;

	if (fd < 0) {
		if (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR)
			rest(tcp);
		return false;
	}
	address_import(&peer, &given, length);
	channel = tcp_adopt(tcp->network, fd, &peer);
	if (channel && !tcp->listener.accepted(&tcp->listener, channel))
		channel->ops->close(channel);
	return true;
}

static void ready(struct fd_watch *watch, uint32_t events)
{
	(void)events;
	for (int i = 0; i < ACCEPT_ROUNDS && accept_one(owner_of(watch, struct tcp_listener, watch)); i++)
		continue;
}

static int start_listening(struct transport_listener *listener, int backlog)
{
	struct tcp_listener *tcp = owner_of(listener, struct tcp_listener, listener);

	return listen(tcp->watch.fd, backlog) ? -errno : loop_watch(tcp->network->loop, &tcp->watch, EPOLLIN);
}

static void close_listener(struct transport_listener *listener)
{
	struct tcp_listener *tcp = owner_of(listener, struct tcp_listener, listener);

	timer_stop(tcp->network->loop, &tcp->rest);
	loop_close_watch(tcp->network->loop, &tcp->watch);
	free(tcp);
}

int tcp_bind(struct transport_network *network, const union inet_address *local, struct transport_listener **result)
{
	struct tcp_listener *tcp = calloc(1, sizeof(*tcp));
	int fd;

	if (!tcp)
		return -ENOMEM;
	tcp->listener =
		(struct transport_listener){ .local = *local, .listen = start_listening, .close = close_listener };
	fd = socket_open_bound(SOCK_STREAM, &tcp->listener.local);
	if (fd < 0) {
		free(tcp);
		return fd;
	}
	tcp_put_off_pacing(network, fd);
	tcp->network = network;
	tcp->watch = (struct fd_watch){ .ready = ready, .fd = fd };
	tcp->rest.expired = wake;
	*result = &tcp->listener;
	return 0;
}
