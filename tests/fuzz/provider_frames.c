/*
 * The frames of both providers, at a MSG, RDM or DGRAM endpoint. The first byte chooses the type. Then come steps of a
 * kind byte and an argument byte; for the kinds that deliver, that many bytes follow.
 */
#include "tests/fuzz/provider_host.h"

enum step { DELIVER, DELIVER_IN_PLACE, ACT, CALL, CHOOSE, GIVE_ROOM, END, STEPS };
enum { PIPES = 4 };

static struct pipe {
	struct transport_channel channel;
	bool open;
	size_t room;
} pipes[PIPES], *current;

static struct transport_listener listener;
static struct transport_mailbox mailbox;
static struct loop *loop;
static volatile uint8_t sum;

/* Reading every byte shows a sanitizer what would have been sent. */
static ssize_t take_bytes(struct transport_channel *channel, const struct iovec *parts, unsigned count)
{
	struct pipe *pipe = owner_of(channel, struct pipe, channel);
	size_t taken = 0;

	fuzz_check(pipe->open);
	for (unsigned i = 0; i < count; i++)
		for (size_t at = 0; at < parts[i].iov_len && pipe->room; at++, pipe->room--, taken++)
			sum += ((const uint8_t *)parts[i].iov_base)[at];
	return taken;
}

static void pause_changed(struct transport_channel *channel)
{
	fuzz_check(owner_of(channel, struct pipe, channel)->open);
}

static void close_pipe(struct transport_channel *channel)
{
	pause_changed(channel);
	owner_of(channel, struct pipe, channel)->open = false;
}

static struct transport_channel *open_pipe(void)
{
	static const struct channel_ops ops = { take_bytes, pause_changed, close_pipe, NULL };

	for (struct pipe *pipe = pipes; pipe < pipes + PIPES; pipe++) {
		if (!pipe->open) {
			*pipe = (struct pipe){ { .ops = &ops, .local = host_address, .peer = host_peer }, true, 500 };
			current = pipe;
			return &pipe->channel;
		}
	}
	return NULL;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int connect_pipe(struct transport_network *network, const union inet_address *local,
			struct transport_listener *home, const union inet_address *peer,
			struct transport_channel **channel)
{
	*channel = open_pipe();
	return *channel ? 0 : -FI_EMFILE;
}

static int start_listening(struct transport_listener *unused, int backlog)
{
	return 0;
}

static void close_listener(struct transport_listener *unused)
{
}

static int bind_listener(struct transport_network *network, const union inet_address *local,
			 struct transport_listener **result)
{
	loop = network->loop;
	listener = (struct transport_listener){ .local = *local, .listen = start_listening, .close = close_listener };
	*result = &listener;
	return 0;
}

static int send_datagram(struct transport_mailbox *unused, const union inet_address *peer, const struct iovec *parts,
			 unsigned count)
{
	return 0;
}

static void close_mailbox(struct transport_mailbox *unused)
{
}

static int open_mailbox(struct transport_network *network, const union inet_address *local,
			struct transport_mailbox **result)
{
	loop = network->loop;
	mailbox = (struct transport_mailbox){ .local = *local, .send = send_datagram, .close = close_mailbox };
	*result = &mailbox;
	return 0;
}

static void deliver(enum fi_ep_type type, const uint8_t *bytes, size_t length, bool in_place)
{
	const struct vector *destination;

	if (type == FI_EP_DGRAM) {
		mailbox.received(&mailbox, &host_peer, bytes, length);
		return;
	}
	if (!current->open || current->channel.paused)
		return;
	destination = in_place && length ? channel_destination(&current->channel) : NULL;
	if (destination) {
		size_t placed = smaller(length, destination->parts[0].iov_len);

		memcpy(destination->parts[0].iov_base, bytes, placed);
		channel_filled(&current->channel, placed);
		bytes += placed;
		length -= placed;
	}
	channel_received(&current->channel, bytes, length);
}

static void take_step(enum fi_ep_type type, enum step step, uint8_t argument, struct fuzz_input *input)
{
	struct transport_channel *channel;

	if (step == DELIVER || step == DELIVER_IN_PLACE) {
		uint8_t *bytes = malloc(argument + !argument);

		fuzz_check(bytes);
		fuzz_take(input, bytes, argument);
		deliver(type, bytes, argument, step == DELIVER_IN_PLACE);
		free(bytes);
	} else if (step == CALL && type != FI_EP_DGRAM && (channel = open_pipe())) {
		fuzz_check(listener.accepted(&listener, channel));
	} else if (step == CHOOSE) {
		current = &pipes[argument % PIPES];
	} else if (step == GIVE_ROOM && current->open) {
		current->room += argument * 8;
		channel_writable(&current->channel);
	} else if (step == END && current->open) {
		channel_ended(&current->channel, argument % 2 ? -FI_ECONNRESET : 0);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct fi_provider provider = { .name = "fuzz" };
	static const struct provider_transport transport = { .provider = &provider,
							     .network_size = sizeof(struct transport_network),
							     .bind = bind_listener,
							     .connect = connect_pipe,
							     .open_mailbox = open_mailbox };
	static const enum fi_ep_type types[] = { FI_EP_MSG, FI_EP_RDM, FI_EP_DGRAM };
	struct fuzz_input input = { data, size };
	enum fi_ep_type type = types[fuzz_byte(&input) % 3];
	struct host host;

	current = pipes;
	host_open(&host, &transport, type);
	while (input.size) {
		enum step step = fuzz_byte(&input) % STEPS;
		uint8_t argument = fuzz_byte(&input);

		if (step == ACT) {
			host_act(&host, argument);
			continue;
		}
		loop_lock(loop);
		take_step(type, step, argument, &input);
		loop_unlock(loop);
	}
	host_close(&host);
	for (int i = 0; i < PIPES; i++)
		fuzz_check(!pipes[i].open);
	return 0;
}
