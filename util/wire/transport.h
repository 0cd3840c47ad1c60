/*
 * What a provider supplies: reliable byte streams, called channels. util/api/ builds libfabric's interface on them.
 * Every call in either direction is made under the loop's lock, and none blocks. Errors are negative errno values.
 */
#pragma once

#include "util/base/address.h"
#include "util/base/loop.h"
#include "util/base/vector.h"

#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>

struct transport_channel;
struct connection;
struct places;

struct channel_ops {
	/* Returns how many bytes it took. If that is not all, channel_writable or channel_ended follows. */
	ssize_t (*send)(struct transport_channel *channel, const struct iovec *parts, unsigned count);
	/* `paused` has changed. After a pause ends it may call channel_received at once. */
	void (*pause_changed)(struct transport_channel *channel);
	/* The bytes that it took are still delivered, if that can be done. No call follows. */
	void (*close)(struct transport_channel *channel);
	/* Optional: the commands of util/provider_controls.h that concern the kernel's socket. */
	int (*control)(struct transport_channel *channel, int command, void *argument);
};

struct transport_channel {
	const struct channel_ops *ops;
	union inet_address local, peer;
	/* The rest is written by util/. */
	struct connection *connection;
	bool paused; /* hand over no bytes */
	bool expecting; /* the peer owes us bytes, so its silence matters */
	bool writes_through; /* CONTROL_WRITE_THROUGH */
	bool more; /* what is sent now need not be pushed */
	bool bulk; /* the last payload was large; the next is best read straight into place */
};

/* Calls from a transport. None of them closes a channel before it returns. */
void channel_received(struct transport_channel *channel, const uint8_t *bytes, size_t length);
/* Where the next bytes belong, for a transport that can put them there itself; it then calls channel_filled. */
const struct vector *channel_destination(struct transport_channel *channel);
void channel_filled(struct transport_channel *channel, size_t length);
void channel_writable(struct transport_channel *channel);
/* After the last byte. `error` is 0 for an orderly end. */
void channel_ended(struct transport_channel *channel, int error);

struct transport_listener {
	union inet_address local;
	int (*listen)(struct transport_listener *listener, int backlog);
	void (*close)(struct transport_listener *listener);
	/* Set by util/. If it refuses the channel, the transport disposes of it. */
	bool (*accepted)(struct transport_listener *listener, struct transport_channel *channel);
	void *owner;
};

/* The socket of an FI_EP_DGRAM endpoint. */
struct transport_mailbox {
	union inet_address local;
	int (*send)(struct transport_mailbox *mailbox, const union inet_address *peer, const struct iovec *parts,
		    unsigned count);
	void (*close)(struct transport_mailbox *mailbox);
	/* Set by util/. */
	void (*received)(struct transport_mailbox *mailbox, const union inet_address *peer, const uint8_t *bytes,
			 size_t length);
	void *owner;
};

/* The arguments of fi_getinfo. */
struct query {
	uint32_t version;
	const char *node, *service;
	uint64_t flags;
	const struct fi_info *hints;
};

/* A transport's state for one fabric starts with this. */
struct transport_network {
	struct loop *loop;
	unsigned spin_count; /* progress passes that a blocking call makes before it sleeps */
	bool paces_only_far; /* CONTROL_PACE_ONLY_FAR */
};

struct provider_transport {
	struct fi_provider *provider;
	uint32_t protocol;
	bool extended; /* offers scalable endpoints, shared contexts and address vectors, fences and triggers */
	size_t network_size;
	int (*find_places)(const struct query *query, struct places *places);
	/* Optional. It allocates nothing, and the loop is not there yet. */
	int (*open)(struct transport_network *network);
	/* Optional. Nothing else is left in the fabric, so this may wait for last bytes to be delivered. */
	void (*close)(struct transport_network *network);
	int (*bind)(struct transport_network *network, const union inet_address *local,
		    struct transport_listener **listener);
	/* `local` may have no family. `home` is the listener of an RDM endpoint, and else NULL. */
	int (*connect)(struct transport_network *network, const union inet_address *local,
		       struct transport_listener *home, const union inet_address *peer,
		       struct transport_channel **channel);
	/* Optional. */
	int (*open_mailbox)(struct transport_network *network, const union inet_address *local,
			    struct transport_mailbox **mailbox);
};
