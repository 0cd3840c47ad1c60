/*
 * An input is a kind and a mask that is laid over the true message of that kind, so that it gets past the first checks;
 * its length is the message's. The exchange may succeed only with the true one. The input is read as a packet too.
 */
#include "rstream/peer/meet/exchange.h"
#include "rstream/peer/meet/packet.h"
#include "tests/fuzz/fuzz.h"

static const struct meeting_secret secret = { 0x1234, "marks" };
static struct meeting_identity identities[2] = { { .scalar = { "connector" } }, { .scalar = { "acceptor" } } };
static const struct exchange_setting settings[2] = {
	{ &identities[0], &secret, { 1, 2 }, { { "one scalar" }, "session" } },
	{ &identities[1], &secret, { 1, 2 }, { { "another scalar" }, "" } },
};

struct wire {
	enum exchange_kind kind; /* of the message that it damages */
	struct exchange_message mask;
	size_t length;
};

static bool carry(const struct wire *wire, enum exchange_kind kind, struct exchange_message *message)
{
	for (size_t i = 0; kind == wire->kind && i < sizeof *message; i++)
		((uint8_t *)message)[i] ^= ((const uint8_t *)&wire->mask)[i];
	return exchange_check(message, kind == wire->kind ? wire->length : sizeof *message, kind) == REASON_NONE;
}

static bool succeeds(const struct wire *wire)
{
	struct exchange connector, acceptor;
	struct exchange_message hello, answer, confirmation;

	fuzz_check(exchange_begin(&connector, &settings[0], 1));
	hello = connector.hello;
	if (!carry(wire, EXCHANGE_HELLO, &hello) || !exchange_answer(&acceptor, &settings[1], &hello, &answer))
		return false;
	if (!carry(wire, EXCHANGE_ANSWER, &answer) || !exchange_take_answer(&connector, &identities[0], &answer))
		return false;
	confirmation = exchange_confirm(&connector, true);
	if (wire->kind != EXCHANGE_CONFIRMATION)
		return true;
	return carry(wire, EXCHANGE_CONFIRMATION, &confirmation) && exchange_is_confirmed(&acceptor, &confirmation);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	struct wire wire = { .kind = EXCHANGE_HELLO + fuzz_byte(&input) % 3 };
	struct syn_marks marks;

	if (packet_read_syn(data, size, &marks) ||
	    packet_read_write(data, size, &(struct packet_place){ 9, 2, 3 }, &marks))
		fuzz_check(size >= 40 && marks.label < 1 << 20);
	if (packet_read_tuple(data, size, 3, &(struct tuple){ 0 }))
		fuzz_check(size >= 40);
	fuzz_check(cpace_load() && exchange_make_identity(&identities[0]) && exchange_make_identity(&identities[1]));
	wire.length = input.size;
	fuzz_take(&input, &wire.mask, sizeof wire.mask);

	bool intact = wire.length == sizeof wire.mask &&
		      !memcmp(&wire.mask, &(struct exchange_message){ 0 }, sizeof wire.mask);

	fuzz_check(succeeds(&wire) == intact);
	return 0;
}
