/*
 * The client end of streams to an echo server that runs under fabsock, with the protocol spoken by hand, so that a test
 * can get any part of it wrong. Whatever fails or takes a minute ends the program with a message.
 */
#pragma once

#include <err.h>

#include "rstream/base/clock.h"
#include "rstream/link/shm/shm.h"
#include "rstream/peer/peer.h"
#include "rstream/stream/step.h"
#include "tests/scenarios/bad_peer/wire.h"

enum { PUPPET_WINDOW = 64 << 10, UPGRADED = NOTICE_READY | NOTICE_STARTED };

#define expect(condition) ((condition) ? (void)0 : errx(1, "%s:%d: not true: %s", __FILE__, __LINE__, #condition))

/* Reads the channel meanwhile. */
#define await(condition)                                                                                               \
	for (uint64_t deadline = clock_now() + 60 * SECOND; !(condition); puppet_listen())                             \
	clock_now() < deadline ? (void)0 : errx(1, "%s:%d: never true: %s", __FILE__, __LINE__, #condition)

struct puppet_channel {
	int fd;
	bool ended;
	int set; /* of proofs */
	uint64_t token; /* the puppet's */
	unsigned heard, descriptors;
	uint8_t *mailbox;
	size_t mailbox_size;
	int doorbells[PEER_DOORBELLS];
	struct message last[MESSAGE_TYPES]; /* of each type */
};

struct puppet {
	int anchor;
	bool is_unproven; /* it offers without showing the anchor */
	struct tuple tuple;
	uint64_t peer_handle;
	uint8_t *memory;
	struct shm_link shm;
};

extern struct puppet_channel channel;

void puppet_listen(void);
void puppet_say(struct message message, int fd);

/* The steps of an upgrade, in order. Only the first stream opens the channel. */
void puppet_bind(struct puppet *puppet, uint16_t server_port);
void puppet_connect(struct puppet *puppet);
void puppet_connect_and_open_channel(struct puppet *puppet);
/* The other way: these make a new channel the current one, and the last returns whether it is admitted. */
void puppet_call(struct puppet *puppet);
void puppet_make_set(void);
bool puppet_knock(struct puppet *puppet);
/* Proves that it holds the anchor, and says so with a seek. */
void puppet_show(struct puppet *puppet);
void puppet_seek(struct puppet *puppet, enum message_type type, int fd);
int puppet_make_memory(struct puppet *puppet, size_t size, bool sealed);
/* Waits to be asked, offers, and returns whether the server accepted. */
bool puppet_offer(struct puppet *puppet, uint32_t window, int memory_fd);
/* Offers, and takes both directions onto the link. */
void puppet_upgrade(struct puppet *puppet);

void puppet_notify(struct puppet *puppet, uint64_t flags);
/* Wakes the server, however it sleeps. */
void puppet_ring(struct puppet *puppet);
void puppet_write(struct puppet *puppet, size_t length);
/* These fail unless the bytes come back that way. */
void puppet_echo_on_link(struct puppet *puppet);
void puppet_echo_on_anchor(struct puppet *puppet);
