/* The carrier on a provider without connections. Usage: carrier_test TRANSPORT */
#include "tests/system/link/pairs.h"

static bool has_ip(const struct card *card)
{
	return card->name_length == sizeof(struct sockaddr_in);
}

FABRIC_TEST(bytes_cross_both_ways_in_any_pieces)
{
	exchange_on_new_pair(LINK_WINDOW, 4 << 20, 18);
	exchange_on_new_pair(LINK_SMALLEST_WINDOW, 200000, 12);
	exchange_on_new_pair(LINK_WINDOW, 30000, 3);
}

FABRIC_TEST(closing_a_link_in_mid_stream_leaves_the_others_alone)
{
	struct end ends[4];

	connect_pair(ends, LINK_WINDOW);
	connect_pair(ends + 2, LINK_WINDOW);
	write_some(ends[2].link, 2, LINK_WINDOW);
	write_some(ends[3].link, 3, LINK_WINDOW);
	close_ends(ends + 2, 1);
	exchange(ends, 2, 500000, 14);
	close_ends(ends + 3, 1);
	exchange(ends, 2, 1000000, 14);
	close_ends(ends, 2);
}

/* The last pair starts after the others, so their first messages have been sent by the time it is done. */
FABRIC_TEST(messages_without_the_proof_are_dropped)
{
	struct invitation invitation, wrong;
	struct end ends[3];

	invite(&ends[0], LINK_WINDOW, &invitation);
	wrong = invitation;
	wrong.proofs.requests[0][3] ^= 1;
	assert_int_equal(follow(&ends[2], LINK_WINDOW, &wrong), REASON_NONE);
	exchange_on_new_pair(LINK_WINDOW, 100000, 10);
	assert_int_equal(follow(&ends[1], LINK_WINDOW, &invitation), REASON_NONE);
	exchange_on_new_pair(LINK_WINDOW, 100000, 10);
	assert_int_equal(look_at(&ends[0])->state, LINK_CONNECTING);
	hand_card(&ends[1], &ends[0]);
	await_state(&ends[0], LINK_UP);
	await_state(&ends[1], LINK_UP);
	exchange(ends, 2, 1000000, 14);
	assert_int_equal(look_at(&ends[2])->state, LINK_CONNECTING);
	close_ends(ends, 3);
}

FABRIC_TEST(every_field_of_a_card_is_checked)
{
	static const struct {
		size_t offset;
		uint8_t value;
		enum reason why;
	} changes[] = {
		{ offsetof(struct card, version), CARD_VERSION + 1, REASON_VERSION },
		{ offsetof(struct card, receives), 7, REASON_PEER_BROKEN },
		{ offsetof(struct card, receives), 64, REASON_PEER_BROKEN },
		{ offsetof(struct card, window_bits), 200, REASON_PEER_BROKEN },
		{ offsetof(struct card, name_length), 0, REASON_PEER_BROKEN },
		{ offsetof(struct card, name_length), 255, REASON_PEER_BROKEN },
		{ offsetof(struct card, longest) + 1, 0, REASON_PEER_BROKEN },
		{ offsetof(struct card, protocol), 255, REASON_LINK_FAILED },
		{ offsetof(struct card, address_format), 255, REASON_LINK_FAILED },
	};
	struct invitation invitation, wrong;
	struct end pair[2];

	invite(&pair[0], LINK_WINDOW, &invitation);
	for (size_t i = 0; i < ARRAY_LENGTH(changes); i++) {
		wrong = invitation;
		((uint8_t *)&wrong.card)[changes[i].offset] = changes[i].value;
		assert_string_equal(reason_name(follow(&pair[1], LINK_WINDOW, &wrong)), reason_name(changes[i].why));
		close_ends(pair + 1, 1);
	}
	close_ends(pair, 1);
}

FABRIC_TEST(an_end_without_connections_takes_no_port)
{
	struct end end;

	assert_int_equal(follow(&end, LINK_WINDOW, &(struct invitation){ .port = 1 }), REASON_LINK_FAILED);
	close_ends(&end, 1);
}

/* So many listeners are sure enough to find some ports taken. */
FABRIC_TEST(an_ip_address_keeps_to_the_side_ports_and_the_anchors_host)
{
	enum { LISTENERS = 10 };
	struct invitation invitation;
	struct sockaddr_in name;
	struct end ends[LISTENERS + 1];

	settings.side_port_first = 20000 + getpid() % 10000;
	settings.side_port_last = settings.side_port_first + LISTENERS + 5;
	for (size_t i = 0; i < LISTENERS; i++) {
		invite(&ends[i], LINK_WINDOW, &invitation);
		if (!has_ip(&invitation.card))
			continue;
		memcpy(&name, invitation.card.name, sizeof name);
		assert_in_range(ntohs(name.sin_port), settings.side_port_first, settings.side_port_last);
		name.sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1);
		memcpy(invitation.card.name, &name, sizeof name);
	}
	settings.side_port_first = settings.side_port_last = 0;
	assert_int_equal(follow(&ends[LISTENERS], LINK_WINDOW, &invitation), REASON_NONE);
	hand_card(&ends[LISTENERS], &ends[LISTENERS - 1]);
	await_state(&ends[LISTENERS], LINK_UP);
	close_ends(ends, ARRAY_LENGTH(ends));
}

FABRIC_TEST(a_writer_that_overruns_the_window_is_caught)
{
	struct end pair[2];

	connect_pair(pair, LINK_SMALLEST_WINDOW);
	pair[1].link->ops->publish(pair[1].link, LINK_SMALLEST_WINDOW + 1);
	await_state(&pair[0], LINK_CORRUPT);
	assert_true(link_unread(pair[0].link) <= LINK_SMALLEST_WINDOW);
	close_ends(pair, 2);
}

FABRIC_TEST(shutting_down_leaves_no_descriptor_or_thread)
{
	int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");

	exchange_on_new_pair(LINK_WINDOW, 100, 4);
	fabric_shut_down();
	assert_int_equal(count_entries("/proc/self/fd"), descriptors);
	assert_int_equal(count_entries("/proc/self/task"), threads);
}

int main(int count, char **arguments)
{
	return run_on_transport(count, arguments);
}
