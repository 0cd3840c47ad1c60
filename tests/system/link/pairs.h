/* Both ends of fabric links in one process, on the transport and address that the arguments name. */
#pragma once

#include <arpa/inet.h>

#include "rstream/base/clock.h"
#include "rstream/link/fabric/fabric.h"
#include "tests/lib/lib.h"
#include "tests/lib/unit.h"

#define PATIENCE (60 * SECOND)

/* An end is refreshed only when fabric_progress names it, so a missing call shows as a hang. */
struct end {
	struct link_owner owner;
	struct link *link;
	bool changed;
};

static struct tuple anchor;
static const struct transport *transport = settings.transports;

static inline void note_change(struct link_owner *owner)
{
	((struct end *)owner)->changed = true;
}

static inline struct link *look_at(struct end *end)
{
	if (end->changed) {
		end->link->ops->refresh_tx(end->link);
		end->link->ops->refresh_rx(end->link);
	}
	end->changed = false;
	return end->link;
}

/* Sleeps as the service thread does, so a lost wake-up fails the test. */
static inline void await_progress(void)
{
	for (uint64_t deadline = clock_now() + PATIENCE; !fabric_progress(true);) {
		struct pollfd wait = { .fd = fabric_wait_fd(), .events = POLLIN };
		struct timespec timeout = clock_timespec(least(fabric_may_sleep(), PATIENCE));

		ppoll(&wait, 1, &timeout, NULL);
		assert_true(clock_now() < deadline);
	}
}

static inline void await_state(struct end *end, enum link_state state)
{
	while (look_at(end)->state < state)
		await_progress();
	assert_int_equal(end->link->state, state);
}

struct invitation {
	struct link_proofs proofs;
	uint16_t port;
	struct card card;
};

static inline void open_end(struct end *end, uint32_t window, const struct link_proofs *proofs)
{
	enum reason why;

	assert_string_equal(reason_name(fabric_prepare(transport, &anchor)), "none");
	*end = (struct end){ .owner.changed = note_change };
	end->link =
		fabric_open(&(struct link_spec){ transport, &anchor, window, &end->owner, NULL, NULL }, proofs, &why);
	assert_string_equal(reason_name(why), "none");
}

static inline void invite(struct end *end, uint32_t window, struct invitation *invitation)
{
	assert_int_equal(getentropy(&invitation->proofs, sizeof invitation->proofs), 0);
	open_end(end, window, &invitation->proofs);
	assert_string_equal(reason_name(fabric_listen(end->link, &invitation->port)), "none");
	invitation->card.version = 0;
	fabric_write_card(end->link, &invitation->card);
}

static inline enum reason follow(struct end *end, uint32_t window, const struct invitation *invitation)
{
	open_end(end, window, &invitation->proofs);
	return invitation->port ? fabric_connect(end->link, invitation->port)
				: fabric_meet(end->link, &invitation->card);
}

static inline void hand_card(struct end *from, struct end *to)
{
	struct card card = { 0 };

	fabric_write_card(from->link, &card);
	assert_int_equal(fabric_meet(to->link, &card), REASON_NONE);
}

static inline void connect_pair(struct end pair[2], uint32_t window)
{
	struct invitation invitation;

	invite(&pair[0], window, &invitation);
	assert_int_equal(follow(&pair[1], window, &invitation), REASON_NONE);
	if (!invitation.port)
		hand_card(&pair[1], &pair[0]);
	await_state(&pair[0], LINK_UP);
	await_state(&pair[1], LINK_UP);
}

static inline void close_ends(struct end *ends, size_t count)
{
	for (size_t i = 0; i < count; i++)
		ends[i].link->ops->close(ends[i].link);
}

static inline uint8_t byte_at(uint64_t offset, size_t stream)
{
	return offset + offset / 251 + stream * 7;
}

static inline size_t write_some(struct link *link, size_t stream, size_t length)
{
	length = least(length, link_room(link));
	for (uint64_t at = link->written; at < link->written + length; at++)
		link->tx_ring[(at - link->tx_origin) & (link->window - 1)] = byte_at(at, stream);
	assert_true(!length || link->ops->publish(link, length));
	fabric_push(link);
	return length;
}

static inline size_t read_some(struct link *link, size_t stream, size_t length)
{
	length = least(length, link_unread(link));
	for (uint64_t at = link->consumed; at < link->consumed + length; at++)
		if (link->rx_ring[(at - link->rx_origin) & (link->window - 1)] != byte_at(at, stream))
			fail_msg("byte %ju is wrong", (uintmax_t)at);
	assert_true(!length || link->ops->release(link, length));
	return length;
}

/* Every end sends until it has written `total`, in pieces of up to 2^bits bytes. */
static inline void exchange(struct end *ends, size_t count, uint64_t total, int bits)
{
	unsigned seed = 1;

	for (size_t done = 0; done < count;) {
		size_t moved = 0;

		done = 0;
		for (size_t i = 0; i < count; i++) {
			struct link *link = look_at(&ends[i]);
			size_t piece = 1 + rand_r(&seed) % (1 << rand_r(&seed) % (bits + 1));

			assert_int_equal(link->state, LINK_UP);
			moved += write_some(link, i, least(piece, total - link->written));
			moved += read_some(link, i ^ 1, 1 + rand_r(&seed) % (1 << bits));
			done += link->consumed == total;
		}
		if (!moved && done < count)
			await_progress();
	}
}

static inline void exchange_on_new_pair(uint32_t window, uint64_t total, int bits)
{
	struct end pair[2];

	connect_pair(pair, window);
	exchange(pair, 2, total, bits);
	close_ends(pair, 2);
}

static inline int shut_down(void **state)
{
	(void)state;
	fabric_shut_down();
	return 0;
}

#define FABRIC_TEST(name) TEST_WITH(name, NULL, shut_down)

static inline int run_on_transport(int count, char **arguments)
{
	const char *name = count > 1 ? arguments[1] : "ofi:tcp";
	const char *address = count > 2 ? arguments[2] : "::ffff:127.0.0.1";
	char error[200] = "that is no address";

	setenv("FABSOCK_TRANSPORT", name, 1);
	if (inet_pton(AF_INET6, address, &anchor.local) != 1 || !settings_load(error, sizeof error)) {
		fprintf(stderr, "%s\n", error);
		return 1;
	}
	anchor.peer = anchor.local;
	return unit_run(name, NULL, NULL);
}
