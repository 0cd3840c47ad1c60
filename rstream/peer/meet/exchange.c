#include "rstream/peer/meet/exchange.h"

#include <string.h>

#define INPUT(object) ((struct cpace_input){ &(object), sizeof(object) })

_Static_assert(sizeof(struct exchange_message) == 96, "it is hashed and sent unpadded");

enum { SALT_KEY = 16, SALT_TAG, SALT_TOKEN };

static const uint8_t magic[4] = { 'F', 'S', 'M', 'T' };

bool exchange_make_identity(struct meeting_identity *identity)
{
	cpace_clamp(&identity->scalar);
	return cpace_multiply(&identity->name, &identity->scalar, NULL);
}

static struct exchange_message new_message(enum exchange_kind kind, uint16_t prefix, unsigned slot)
{
	struct exchange_message message = { .head = { .version = EXCHANGE_VERSION, kind, prefix, slot } };

	memcpy(message.head.magic, magic, sizeof magic);
	return message;
}

enum reason exchange_check(const struct exchange_message *message, size_t length, enum exchange_kind kind)
{
	if (length < sizeof message->head || memcmp(message->head.magic, magic, sizeof magic) != 0)
		return REASON_NOT_MET;
	if (message->head.version != EXCHANGE_VERSION)
		return REASON_VERSION;
	return length == sizeof *message && message->head.kind == kind ? REASON_NONE : REASON_NOT_MET;
}

struct exchange_message exchange_refusal(void)
{
	return new_message(EXCHANGE_REFUSAL, 0, 0);
}

/* The place is part of the generator, so a share that was made for another listening socket is of no use. */
static bool make_share(struct exchange *exchange, const struct exchange_setting *setting,
		       struct exchange_message *message)
{
	struct {
		struct exchange_head head;
		struct meeting_place place;
	} channel = { exchange->hello.head, setting->place };
	struct cpace_point generator =
		cpace_generator(INPUT(setting->secret->password), INPUT(channel), INPUT(exchange->hello.tag));

	exchange->scalar = setting->random.scalar;
	cpace_clamp(&exchange->scalar);
	message->name = setting->identity->name;
	return cpace_multiply(&message->share, &exchange->scalar, &generator);
}

/* The key takes in the product of the two identities as well, so that nobody can go by another's name. */
static bool derive_key(struct exchange *exchange, const struct meeting_identity *identity,
		       const struct exchange_message *answer, const struct exchange_message *theirs)
{
	const struct exchange_message *hello = &exchange->hello;
	struct {
		struct cpace_point product, pair;
		uint8_t session_key[CPACE_KEY_SIZE];
		struct key first_half;
	} secrets;
	bool valid = cpace_multiply(&secrets.product, &exchange->scalar, &theirs->share) &&
		     cpace_multiply(&secrets.pair, &identity->scalar, &theirs->name);

	if (valid) {
		cpace_key(secrets.session_key, INPUT(hello->tag), &secrets.product,
			  (struct cpace_share){ &hello->share, INPUT(hello->name) },
			  (struct cpace_share){ &answer->share, INPUT(answer->name) });
		memcpy(&secrets.first_half, secrets.session_key, KEY_SIZE);
		crypto_hash(&exchange->key, KEY_SIZE, &secrets.first_half, SALT_KEY, &secrets.pair,
			    sizeof secrets.pair);
	}
	explicit_bzero(&secrets, sizeof secrets);
	explicit_bzero(&exchange->scalar, sizeof exchange->scalar);
	if (!valid)
		return false;

	uint64_t hash[2];

	crypto_hash(hash, sizeof hash, &exchange->key, SALT_TOKEN, magic, sizeof magic);
	exchange->token = hash[0] << 16 | hello->head.prefix;
	exchange->peer_name = theirs->name;
	return true;
}

static void compute_tag(const struct exchange *exchange, const struct exchange_message *message, uint8_t tag[MAC_SIZE])
{
	crypto_hash(tag, MAC_SIZE, &exchange->key, SALT_TAG, message, offsetof(struct exchange_message, tag));
}

static bool has_right_tag(const struct exchange *exchange, const struct exchange_message *message)
{
	uint8_t tag[MAC_SIZE];

	compute_tag(exchange, message, tag);
	return crypto_same_mac(tag, message->tag);
}

bool exchange_begin(struct exchange *exchange, const struct exchange_setting *setting, unsigned slot)
{
	exchange->hello = new_message(EXCHANGE_HELLO, setting->secret->prefix, slot);
	memcpy(exchange->hello.tag, setting->random.session, sizeof exchange->hello.tag);
	return make_share(exchange, setting, &exchange->hello);
}

bool exchange_answer(struct exchange *exchange, const struct exchange_setting *setting,
		     const struct exchange_message *hello, struct exchange_message *answer)
{
	exchange->hello = *hello;
	*answer = new_message(EXCHANGE_ANSWER, hello->head.prefix, hello->head.slot);
	if (!make_share(exchange, setting, answer) || !derive_key(exchange, setting->identity, answer, hello))
		return false;
	compute_tag(exchange, answer, answer->tag);
	return true;
}

bool exchange_take_answer(struct exchange *exchange, const struct meeting_identity *identity,
			  const struct exchange_message *answer)
{
	return derive_key(exchange, identity, answer, answer) && has_right_tag(exchange, answer);
}

struct exchange_message exchange_confirm(const struct exchange *exchange, bool keep)
{
	struct exchange_message message =
		new_message(EXCHANGE_CONFIRMATION, exchange->hello.head.prefix, exchange->hello.head.slot);

	message.head.keep = keep;
	compute_tag(exchange, &message, message.tag);
	return message;
}

bool exchange_is_confirmed(const struct exchange *exchange, const struct exchange_message *confirmation)
{
	return has_right_tag(exchange, confirmation);
}
