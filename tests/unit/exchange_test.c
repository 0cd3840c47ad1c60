/* CPace against its published vectors, the exchange on top of it, and the reading of packets. */
#include "rstream/peer/meet/exchange.h"
#include "rstream/peer/meet/packet.h"
#include "tests/lib/unit.h"

#define TEXT(text) ((struct cpace_input){ text, sizeof(text) - 1 })

static size_t from_hex(void *bytes, const char *hex)
{
	size_t size = strlen(hex) / 2;

	for (size_t i = 0; i < size; i++)
		assert_int_equal(sscanf(hex + 2 * i, "%2hhx", (uint8_t *)bytes + i), 1);
	return size;
}

static void assert_hex(const void *bytes, const char *hex)
{
	uint8_t wanted[CPACE_KEY_SIZE];
	size_t size = from_hex(wanted, hex);

	assert_memory_equal(bytes, wanted, size);
}

/* draft-irtf-cfrg-cpace, "Test vector for CPace using group ristretto255 and hash SHA-512". */
TEST(cpace_matches_the_draft)
{
	uint8_t id[16], key[CPACE_KEY_SIZE];
	struct cpace_input session = { id, from_hex(id, "7e4b4791d6a8ef019b936c79fb7f2c57") };
	struct cpace_point generator = cpace_generator(TEXT("Password"), TEXT("oc\vB_responder\vA_initiator"), session);
	struct cpace_point share_a, share_b, product;
	struct cpace_scalar a, b;

	assert_hex(&generator, "a6fc82c3b8968fbb2e06fee81ca858586dea50d248f0c7ca6a18b0902a30b36b");
	from_hex(&a, "da3d23700a9e5699258aef94dc060dfda5ebb61f02a5ea77fad53f4ff0976d08");
	from_hex(&b, "d2316b454718c35362d83d69df6320f38578ed5984651435e2949762d900b80d");
	assert_true(cpace_multiply(&share_a, &a, &generator) && cpace_multiply(&share_b, &b, &generator));
	assert_hex(&share_a, "d40fb265a7abeaee7939d91a585fe59f7053f982c296ec413c624c669308f87a");
	assert_hex(&share_b, "08bcf6e9777a9c313a3db6daa510f2d398403319c2341bd506a92e672eb7e307");
	assert_true(cpace_multiply(&product, &a, &share_b));
	assert_hex(&product, "e22b1ef7788f661478f3cddd4c600774fc0f41e6b711569190ff88fa0e607e09");
	cpace_key(key, session, &product, (struct cpace_share){ &share_a, TEXT("ADa") },
		  (struct cpace_share){ &share_b, TEXT("ADb") });
	assert_hex(key, "4c5469a16b2364c4b944ebc1a79e51d1674ad47db26e8718154f59faebfaa52d"
			"8346f30aa58377117eb20d527f2cbc5c76381f7fd372e89df8239f87f2e02ed1");
}

TEST(neutral_and_invalid_points_are_refused)
{
	struct cpace_point point = { { 0 } }, product;

	assert_false(cpace_multiply(&product, &(struct cpace_scalar){ { 7 } }, &point));
	memset(&point, 0xff, sizeof point);
	assert_false(cpace_multiply(&product, &(struct cpace_scalar){ { 7 } }, &point));
}

struct party {
	struct meeting_identity identity;
	struct meeting_secret secret;
	struct exchange_setting setting;
	struct exchange exchange;
};

static void prepare(struct party *party)
{
	*party = (struct party){ .secret = { 0x1234, "marks" },
				 .setting = { &party->identity, &party->secret, .place = { 1, 2 } } };
	assert_true(crypto_random(&party->identity, sizeof party->identity));
	assert_true(crypto_random(&party->setting.random, sizeof party->setting.random));
	assert_true(exchange_make_identity(&party->identity));
}

/* The two must come to the same verdict, even if the connector confirms what it should not. */
static bool agree(struct party *connector, struct party *acceptor)
{
	struct exchange_message answer;

	assert_true(exchange_begin(&connector->exchange, &connector->setting, 0));
	assert_true(exchange_answer(&acceptor->exchange, &acceptor->setting, &connector->exchange.hello, &answer));

	bool believed = exchange_take_answer(&connector->exchange, &connector->identity, &answer);
	struct exchange_message confirmation = exchange_confirm(&connector->exchange, true);

	assert_int_equal(exchange_is_confirmed(&acceptor->exchange, &confirmation), believed);
	return believed;
}

TEST(only_the_same_secret_place_and_true_names_agree)
{
	struct party connector, acceptor, other;

	prepare(&connector);
	prepare(&acceptor);
	prepare(&other);
	assert_true(agree(&connector, &acceptor));
	assert_int_equal(connector.exchange.token, acceptor.exchange.token);
	assert_int_equal((uint16_t)connector.exchange.token, 0x1234);
	assert_memory_equal(&connector.exchange.peer_name, &acceptor.identity.name, CPACE_ELEMENT_SIZE);
	assert_memory_equal(&acceptor.exchange.peer_name, &connector.identity.name, CPACE_ELEMENT_SIZE);

	acceptor.secret.password[7] ^= 1;
	assert_false(agree(&connector, &acceptor));
	prepare(&acceptor);
	acceptor.setting.place.inode++;
	assert_false(agree(&connector, &acceptor));
	prepare(&acceptor);
	acceptor.identity.name = other.identity.name;
	assert_false(agree(&connector, &acceptor));
	prepare(&acceptor);
	connector.identity.name = other.identity.name;
	assert_false(agree(&connector, &acceptor));
}

#define ETHERNET "020000000001020000000002"
#define IPV6_ADDRESSES "fd000000000000000000000000000002fd000000000000000000000000000001"

static void assert_marks(const char *syn_hex, const char *write_hex, uint32_t label)
{
	struct packet_place place = { .bytes_before = 0x100000020, .segments_before = 5, .length = 3 };
	uint8_t packet[PACKET_HEADERS_SIZE];
	struct syn_marks marks[2];
	size_t length = from_hex(packet, syn_hex);

	assert_true(packet_read_syn(packet, length, &marks[0]));
	assert_false(packet_read_syn(packet, length - 1, &marks[1]));
	length = from_hex(packet, write_hex);
	assert_false(packet_read_syn(packet, length, &marks[1]));
	assert_true(packet_read_write(packet, length, &place, &marks[1]));
	for (int i = 0; i < 2; i++) {
		assert_int_equal(marks[i].sequence, 0xfffffff0);
		assert_int_equal(marks[i].label, label);
	}
	place.length++;
	assert_false(packet_read_write(packet, length, &place, &marks[1]));
}

TEST(a_write_leads_back_to_the_syn_across_wraps)
{
	assert_marks("45000028fffe4000400600000a0000020a000001"
		     "80001b58fffffff0000000005002ffff00000000",
		     ETHERNET "0800"
			      "4500002b00034000400600000a0000020a000001"
			      "80001b5800000011000000015018ffff00000000",
		     0xfffe);
	assert_marks("600abcde00140640" IPV6_ADDRESSES "80001b58fffffff0000000005002ffff00000000",
		     ETHERNET "86dd"
			      "6b8abcde00170640" IPV6_ADDRESSES "80001b5800000011000000015018ffff00000000",
		     0xabcde);
}

TEST(a_write_shows_its_addresses_even_without_a_flow_label)
{
	uint8_t packet[PACKET_HEADERS_SIZE];
	struct tuple tuple = { .scope = 7 };
	size_t length = from_hex(packet, ETHERNET "86dd6000000000170640" IPV6_ADDRESSES
						  "80001b5800000011000000015018ffff00000000");

	assert_false(packet_read_tuple(packet, length, 4, &tuple));
	assert_true(packet_read_tuple(packet, length, 3, &tuple));
	assert_true(tuple.local.s6_addr[15] == 2 && tuple.peer.s6_addr[15] == 1 && tuple.scope == 7);
	assert_true(tuple.local_port == 0x8000 && tuple.peer_port == 7000);
}

TEST(a_flow_label_of_zero_is_no_secret)
{
	uint8_t packet[PACKET_HEADERS_SIZE];
	size_t length = from_hex(packet, "6000000000140640" IPV6_ADDRESSES "80001b58fffffff0000000005002ffff00000000");

	assert_false(packet_read_syn(packet, length, &(struct syn_marks){ 0 }));
}

int main(void)
{
	return cpace_load() ? unit_run("exchange", NULL, NULL) : 1;
}
