/*
 * What a provider supplies: reliable byte streams, called channels. util/ builds all of libfabric's interface on them.
 * Every call in either direction is made under the loop's lock, and none blocks. Errors are negative errno values.
 */
#pragma once

#include "util/address.h"
#include "util/loop.h"
#include "util/vector.h"

#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>

/* Marks a protocol number as a provider's own. libfabric's headers lack FI_PROV_SPECIFIC from 1.21 on. */
#define PROVIDER_SPECIFIC (UINT32_C(1) << 31)

struct channel;
struct connection;
struct places;

struct channel_ops {
	/* Returns how many bytes it took. If that is not all, channel_writable or channel_ended follows. */
	ssize_t (*send)(struct channel *channel, const struct iovec *parts, unsigned count);
	/* `paused` has changed. After a pause ends it may call channel_received at once. */
	void (*pause_changed)(struct channel *channel);
	/* The bytes that it took are still delivered, if that can be done. No call follows. */
	void (*close)(struct channel *channel);
};

struct channel {
	const struct channel_ops *ops;
	union address local, peer;
	/* The rest is written by util/. */
	struct connection *connection;
	bool paused; /* hand over no bytes */
	bool expecting; /* the peer owes us bytes, so its silence matters */
	bool bulk; /* the last payload was large; the next is best read straight into place */
};

/* Calls from a transport. None of them closes a channel before it returns. */
void channel_received(struct channel *channel, const uint8_t *bytes, size_t length);
/* Where the next bytes belong, for a transport that can put them there itself; it then calls channel_filled. */
const struct vector *channel_destination(struct channel *channel);
void channel_filled(struct channel *channel, size_t length);
void channel_writable(struct channel *channel);
/* After the last byte. `error` is 0 for an orderly end. */
void channel_ended(struct channel *channel, int error);

struct listener {
	union address local;
	int (*listen)(struct listener *listener, int backlog);
	void (*close)(struct listener *listener);
	/* Set by util/. If it refuses the channel, the transport disposes of it. */
	bool (*accepted)(struct listener *listener, struct channel *channel);
	void *owner;
};

/* The socket of an FI_EP_DGRAM endpoint. */
struct mailbox {
	union address local;
	int (*send)(struct mailbox *mailbox, const union address *peer, const struct iovec *parts, unsigned count);
	void (*close)(struct mailbox *mailbox);
	void *owner;
};

void mailbox_received(struct mailbox *mailbox, const union address *peer, const uint8_t *bytes, size_t length);

/* The arguments of fi_getinfo. */
struct query {
	uint32_t version;
	const char *node, *service;
	uint64_t flags;
	const struct fi_info *hints;
};

/* A transport's state for one fabric starts with this. */
struct network {
	struct loop *loop;
	unsigned spin_count; /* progress passes that a blocking call makes before it sleeps */
};

struct transport {
	struct fi_provider *provider;
	uint32_t protocol;
	bool extended; /* offers scalable endpoints, shared contexts and address vectors, fences and triggers */
	size_t network_size;
	int (*find_places)(const struct query *query, struct places *places);
	/* Optional. It allocates nothing, and the loop is not there yet. */
	int (*open)(struct network *network);
	/* Optional. Nothing else is left in the fabric, so this may wait for last bytes to be delivered. */
	void (*close)(struct network *network);
	int (*bind)(struct network *network, const union address *local, struct listener **listener);
	/* `local` may have no family. `home` is the listener of an RDM endpoint, and else NULL. */
	int (*connect)(struct network *network, const union address *local, struct listener *home,
		       const union address *peer, struct channel **channel);
	/* Optional. */
	int (*open_mailbox)(struct network *network, const union address *local, struct mailbox **mailbox);
};

struct fi_provider *fi_prov_ini(void);

/* What a provider's getinfo and fabric calls come down to. */
int provider_getinfo(const struct transport *transport, const struct query *query, struct fi_info **infos);
int provider_open_fabric(const struct transport *transport, const struct fi_fabric_attr *attr,
			 struct fid_fabric **result, void *context);

/* Defines a struct fi_provider whose calls go to `transport`. */
#define PROVIDER_DEFINE(variable, provider_name, transport)                                                            \
	static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,                   \
			    const struct fi_info *hints, struct fi_info **infos)                                       \
	{                                                                                                              \
		return provider_getinfo(&(transport), &(struct query){ version, node, service, flags, hints }, infos); \
	}                                                                                                              \
	static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **result, void *context)                 \
	{                                                                                                              \
		return provider_open_fabric(&(transport), attr, result, context);                                      \
	}                                                                                                              \
	struct fi_provider variable = {                                                                                \
		.version = FI_VERSION(0, 1), .name = (provider_name), .getinfo = get_info, .fabric = open_fabric       \
	}
