/* The handshake and the channel's MACs, without a network. */
#include <arpa/inet.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "rstream/peer/remote/handshake.h"

#include <cmocka.h>

enum { PORT = 7000 };

static struct key key;
static struct handshake connector, acceptor;
static struct rendezvous_greeting hello, open, acceptance;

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
	handshake_write(&acceptor, &key, GREETING_HELLO, PORT, &hello);
	assert_int_equal(handshake_read(&connector, &key, GREETING_HELLO, &hello, sizeof hello), REASON_NONE);
	handshake_write(&connector, &key, GREETING_OPEN, 0, &open);
	handshake_write(&connector, &key, GREETING_ACCEPT, 0, &acceptance);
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

static void both_ends_come_to_agree(void **state)
{
	struct rendezvous_greeting answer;

	(void)state;
	assert_int_equal(handshake_read(&acceptor, &key, GREETING_OPEN, &open, sizeof open), REASON_NONE);
	handshake_write(&acceptor, &key, GREETING_ACCEPT, 0, &answer);
	assert_int_equal(handshake_read(&connector, &key, GREETING_ACCEPT, &answer, sizeof answer), REASON_NONE);
	assert_memory_equal(&connector, &acceptor, sizeof connector);
}

/* These values were computed from the format's description with Python's hashlib. */
static void version_1_is_unchanged(void **state)
{
	struct remote_session session;
	uint8_t mac[MAC_SIZE];

	(void)state;
	assert_memory_equal(hello.mac, "\xbc\x05\x93\xa3\x37\x7d\x73\xb8\x17\xb0\x2e\xeb\xb1\x99\xf8\xa0", MAC_SIZE);
	assert_memory_equal(open.mac, "\xbc\xb4\x44\x03\x69\x3c\xca\x89\x34\x3e\xfa\x6c\x4d\xbf\xbd\xe4", MAC_SIZE);
	assert_memory_equal(acceptance.mac, "\x83\x28\x47\xfe\x7b\x09\xd7\x24\x4e\x50\x73\xbb\x3c\x94\xe7\xd3",
			    MAC_SIZE);
	session_start(&session, &connector, &key, true);
	session_seal(&session, "first", 5, mac);
	session_seal(&session, "second", 6, mac);
	assert_memory_equal(mac, "\x93\x84\x91\x95\xd9\x31\x02\x04\x54\x1a\x5d\xb6\x41\x88\xf2\xe4", MAC_SIZE);
}

static void assert_only_intact(const struct handshake *end, enum greeting_kind kind,
			       struct rendezvous_greeting greeting)
{
	for (size_t length = 0; length < 2 * sizeof greeting; length++)
		assert_int_equal(verdict(*end, kind, &greeting, length) == REASON_NONE, length == sizeof greeting);
	for (size_t bit = 0; bit < 8 * sizeof greeting; bit++) {
		struct rendezvous_greeting damaged = greeting;

		((uint8_t *)&damaged)[bit / 8] ^= 1 << bit % 8;
		assert_int_not_equal(verdict(*end, kind, &damaged, sizeof damaged), REASON_NONE);
	}
}

static void short_long_and_damaged_greetings_are_refused(void **state)
{
	(void)state;
	assert_only_intact(&connector, GREETING_HELLO, hello);
	assert_only_intact(&acceptor, GREETING_OPEN, open);
	assert_only_intact(&connector, GREETING_ACCEPT, acceptance);
}

static void replayed_greetings_are_refused(void **state)
{
	(void)state;
	acceptor.acceptor_nonce[0]++;
	assert_int_equal(verdict(acceptor, GREETING_OPEN, &open, sizeof open), REASON_WRONG_KEY);
	connector.connector_nonce[0]++;
	assert_int_equal(verdict(connector, GREETING_ACCEPT, &acceptance, sizeof acceptance), REASON_WRONG_KEY);
}

static void relayed_greetings_are_refused(void **state)
{
	(void)state;
	acceptor.channel.connector_port++;
	assert_int_equal(verdict(acceptor, GREETING_OPEN, &open, sizeof open), REASON_WRONG_KEY);
	connector.anchor.acceptor_port++;
	assert_int_equal(verdict(connector, GREETING_HELLO, &hello, sizeof hello), REASON_NO_PEER);
	hello.anchor = connector.anchor;
	assert_int_equal(verdict(connector, GREETING_HELLO, &hello, sizeof hello), REASON_WRONG_KEY);
}

static void reflected_greetings_are_refused(void **state)
{
	(void)state;
	assert_int_equal(verdict(connector, GREETING_ACCEPT, &open, sizeof open), REASON_NO_PEER);
	open.head.kind = GREETING_ACCEPT;
	assert_int_equal(verdict(connector, GREETING_ACCEPT, &open, sizeof open), REASON_WRONG_KEY);
	hello.head.kind = GREETING_OPEN;
	assert_int_equal(verdict(acceptor, GREETING_OPEN, &hello, sizeof hello), REASON_WRONG_KEY);
}

static void both_ends_learn_of_another_key_or_version(void **state)
{
	struct greeting_head refusal = handshake_refusal(&hello.head);

	(void)state;
	key.bytes[KEY_SIZE - 1]++;
	assert_int_equal(verdict(connector, GREETING_HELLO, &hello, sizeof hello), REASON_WRONG_KEY);
	assert_int_equal(handshake_read_refusal(&acceptor, &refusal, sizeof refusal), REASON_WRONG_KEY);
	hello.head.version = refusal.version = HANDSHAKE_VERSION + 1;
	assert_int_equal(verdict(connector, GREETING_HELLO, &hello, 200), REASON_VERSION);
	assert_int_equal(handshake_read_refusal(&acceptor, &refusal, sizeof refusal), REASON_VERSION);
	assert_int_equal(handshake_read_refusal(&acceptor, &refusal, sizeof refusal - 1), REASON_NO_PEER);
	refusal.nonce[0]++;
	assert_int_equal(handshake_read_refusal(&acceptor, &refusal, sizeof refusal), REASON_NO_PEER);
}

static void messages_pass_once_in_order_and_one_way(void **state)
{
	struct remote_session near, far, other;
	uint8_t first[MAC_SIZE], second[MAC_SIZE];

	(void)state;
	session_start(&near, &connector, &key, true);
	session_start(&far, &connector, &key, false);
	connector.acceptor_nonce[0]++;
	session_start(&other, &connector, &key, false);
	session_seal(&near, "one", 3, first);
	session_seal(&near, "two", 3, second);
	assert_false(session_verify(&near, "one", 3, first));
	assert_false(session_verify(&other, "one", 3, first));
	assert_false(session_verify(&far, "two", 3, second));
	assert_false(session_verify(&far, "One", 3, first));
	assert_true(session_verify(&far, "one", 3, first));
	assert_false(session_verify(&far, "one", 3, first));
	assert_true(session_verify(&far, "two", 3, second));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(both_ends_come_to_agree, greet),
		cmocka_unit_test_setup(version_1_is_unchanged, greet),
		cmocka_unit_test_setup(short_long_and_damaged_greetings_are_refused, greet),
		cmocka_unit_test_setup(replayed_greetings_are_refused, greet),
		cmocka_unit_test_setup(relayed_greetings_are_refused, greet),
		cmocka_unit_test_setup(reflected_greetings_are_refused, greet),
		cmocka_unit_test_setup(both_ends_learn_of_another_key_or_version, greet),
		cmocka_unit_test_setup(messages_pass_once_in_order_and_one_way, greet),
	};

	return crypto_load() ? cmocka_run_group_tests(tests, NULL, NULL) : 1;
}
