/* The handshake and the proof of a stream, without a network. */
#include <arpa/inet.h>

#include "rstream/peer/remote/handshake.h"
#include "rstream/peer/remote/vetting.h"
#include "tests/lib/unit.h"

enum { PORT = 7000 };

static struct key key;
static struct handshake connector, acceptor;
static struct rendezvous_greeting hello, answer, open;

/* Leaves each end as it is just before it reads its last greeting. */
static int greet(void **state)
{
	struct tuple anchor = { .local_port = 40000, .peer_port = 80 };

	(void)state;
	for (int i = 0; i < KEY_SIZE; i++)
		key.bytes[i] = i;
	inet_pton(AF_INET6, "::ffff:192.0.2.1", &anchor.local);
	inet_pton(AF_INET6, "::ffff:192.0.2.2", &anchor.peer);
	connector = (struct handshake){
		.anchor = connection_name_of(&anchor, true),
		.channel = connection_name_of(&(struct tuple){ anchor.local, anchor.peer, 40001, PORT, 0 }, true),
		.connector_nonce = "cccccccccccccccc",
	};
	acceptor = (struct handshake){
		.anchor = connection_name_of(&(struct tuple){ anchor.peer, anchor.local, 80, 40000, 0 }, false),
		.channel = connector.channel,
		.acceptor_nonce = "aaaaaaaaaaaaaaaa",
	};
	handshake_write(&connector, &key, 1, GREETING_HELLO, &hello);
	assert_int_equal(handshake_read(&acceptor, &key, GREETING_HELLO, &hello, sizeof hello), REASON_NONE);
	handshake_write(&acceptor, &key, 1, GREETING_ANSWER, &answer);
	handshake_write(&acceptor, &key, 1, GREETING_OPEN, &open);
	return 0;
}

/* Reads on a copy, and checks that a refused greeting teaches nothing. */
static enum reason verdict(struct handshake end, enum greeting_kind kind, const struct rendezvous_greeting *greeting,
			   size_t length)
{
	struct handshake before = end;
	enum reason reason = handshake_read(&end, &key, kind, greeting, length);

	if (reason != REASON_NONE)
		assert_memory_equal(&end, &before, sizeof end);
	return reason;
}

TEST_WITH(both_ends_come_to_agree, greet, NULL)
{
	assert_int_equal(handshake_read(&connector, &key, GREETING_ANSWER, &answer, sizeof answer), REASON_NONE);
	handshake_write(&connector, &key, 1, GREETING_OPEN, &open);
	assert_int_equal(handshake_read(&acceptor, &key, GREETING_OPEN, &open, sizeof open), REASON_NONE);
	assert_memory_equal(&connector, &acceptor, sizeof connector);
}

/* These values were computed from the format's description with Python's hashlib. */
TEST_WITH(version_2_is_unchanged, greet, NULL)
{
	struct remote_session session;

	assert_memory_equal(hello.macs, "\x67\xa9\x0c\xa6\x87\x7f\xcb\x1a\xd5\xb1\x7c\x4e\x49\xa8\x24\xfb", MAC_SIZE);
	assert_memory_equal(answer.macs, "\x35\x57\x68\x50\xd4\x07\x0b\x35\xde\xd6\x99\xba\x04\xa4\x50\x30", MAC_SIZE);
	assert_memory_equal(open.macs, "\x70\x25\x83\xac\x17\x22\x86\x58\x2a\x0d\x67\x02\x23\xb5\x75\xa0", MAC_SIZE);
	session_start(&session, &acceptor, &key, true);
	assert_memory_equal(&session.send_key, "\xca\xf6\x79\x26\x19\xe2\xe9\xd5", 8);
	assert_memory_equal(&session.receive_key, "\x1c\xba\xfc\x43\x31\x1b\xaa\x7e", 8);
}

TEST_WITH(any_of_the_connectors_keys_will_do, greet, NULL)
{
	struct key keys[MOST_KEYS] = { [MOST_KEYS - 1] = key };

	handshake_write(&connector, keys, MOST_KEYS, GREETING_HELLO, &hello);
	assert_int_equal(verdict(acceptor, GREETING_HELLO, &hello, sizeof hello), REASON_NONE);
}

static void assert_only_intact(const struct handshake *end, enum greeting_kind kind,
			       struct rendezvous_greeting greeting)
{
	for (size_t length = 0; length < 2 * sizeof greeting; length++)
		assert_int_equal(verdict(*end, kind, &greeting, length) == REASON_NONE, length == sizeof greeting);
	for (size_t bit = 0; bit < 8 * (sizeof greeting.head + MAC_SIZE); bit++) {
		struct rendezvous_greeting damaged = greeting;

		((uint8_t *)&damaged)[bit / 8] ^= 1 << bit % 8;
		assert_int_not_equal(verdict(*end, kind, &damaged, sizeof damaged), REASON_NONE);
	}
}

TEST_WITH(short_long_and_damaged_greetings_are_refused, greet, NULL)
{
	assert_only_intact(&acceptor, GREETING_HELLO, hello);
	assert_only_intact(&connector, GREETING_ANSWER, answer);
	assert_only_intact(&acceptor, GREETING_OPEN, open);
}

TEST_WITH(replayed_greetings_are_refused, greet, NULL)
{
	acceptor.acceptor_nonce[0]++;
	assert_int_equal(verdict(acceptor, GREETING_OPEN, &open, sizeof open), REASON_WRONG_KEY);
	connector.connector_nonce[0]++;
	assert_int_not_equal(verdict(connector, GREETING_ANSWER, &answer, sizeof answer), REASON_NONE);
}

TEST_WITH(relayed_greetings_are_refused, greet, NULL)
{
	connector.channel.connector_port++;
	assert_int_equal(verdict(connector, GREETING_ANSWER, &answer, sizeof answer), REASON_NAT);
	acceptor.anchor.acceptor_port++;
	assert_int_equal(verdict(acceptor, GREETING_HELLO, &hello, sizeof hello), REASON_NO_PEER);
	hello.head.anchor = acceptor.anchor;
	assert_int_equal(verdict(acceptor, GREETING_HELLO, &hello, sizeof hello), REASON_WRONG_KEY);
}

TEST_WITH(reflected_greetings_are_refused, greet, NULL)
{
	assert_int_equal(verdict(acceptor, GREETING_OPEN, &answer, sizeof answer), REASON_NO_PEER);
	answer.head.kind = GREETING_OPEN;
	assert_int_equal(verdict(acceptor, GREETING_OPEN, &answer, sizeof answer), REASON_WRONG_KEY);
	hello.head.kind = GREETING_ANSWER;
	assert_int_not_equal(verdict(connector, GREETING_ANSWER, &hello, sizeof hello), REASON_NONE);
}

TEST_WITH(both_ends_learn_of_another_key_or_version, greet, NULL)
{
	key.bytes[KEY_SIZE - 1]++;
	assert_int_equal(verdict(acceptor, GREETING_HELLO, &hello, sizeof hello), REASON_WRONG_KEY);
	handshake_write(&acceptor, NULL, 0, GREETING_REFUSAL, &answer);
	assert_int_equal(verdict(connector, GREETING_ANSWER, &answer, sizeof answer), REASON_WRONG_KEY);
	assert_false(handshake_is_complete(&hello, 5));
	hello.head.version = answer.head.version = HANDSHAKE_VERSION + 1;
	assert_true(handshake_is_complete(&hello, 5));
	assert_int_equal(verdict(acceptor, GREETING_HELLO, &hello, 5), REASON_VERSION);
	assert_int_equal(verdict(connector, GREETING_ANSWER, &answer, sizeof answer), REASON_VERSION);
}

static struct vetting vetting_of(bool is_connector, uint32_t sequence, bool peer_can_know)
{
	struct vetting vetting = { 0 };

	vetting_learn(&vetting, is_connector, sequence ? &(struct syn_marks){ sequence, 0 } : NULL, peer_can_know);
	return vetting;
}

static enum reason judges(struct vetting judge, struct vetting other)
{
	return vetting_judge(&judge, vetting_flags(&other));
}

TEST(an_end_that_knows_its_syn_wants_the_other_half)
{
	struct vetting client = vetting_of(true, 0x12345678, true), server = vetting_of(false, 0x12345678, true);

	assert_int_equal(judges(client, server), REASON_NONE);
	assert_int_equal(judges(server, client), REASON_NONE);
	assert_int_equal(judges(client, client), REASON_PROXY);
	assert_int_equal(judges(server, server), REASON_PROXY);
	assert_int_equal(judges(client, vetting_of(false, 0, true)), REASON_NO_PROOF);
	assert_int_equal(judges(server, vetting_of(true, 0, true)), REASON_NO_PROOF);
	assert_int_equal(judges(vetting_of(false, 0x12345678, false), vetting_of(true, 0, false)), REASON_NONE);
}

TEST(a_half_cannot_be_found_by_trying)
{
	struct vetting server = vetting_of(false, 0x12345678, true);

	for (uint32_t half = 0; half <= UINT16_MAX; half++)
		assert_int_equal(vetting_judge(&server, SYN_SHOWN | half << SYN_HALF_SHIFT), REASON_PROXY);
}

int main(void)
{
	return crypto_load() ? unit_run("handshake", NULL, NULL) : 1;
}
