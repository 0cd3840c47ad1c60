/*
 * The three messages by which two processes prove that they hold the ends of one connection (docs/formats/meeting.md).
 * No I/O: the caller brings the bytes and the random numbers, and has called cpace_load.
 */
#pragma once

#include "rstream/base/crypto.h"
#include "rstream/base/reason.h"
#include "rstream/peer/meet/cpace.h"

enum { EXCHANGE_VERSION = 1, SECRET_SIZE = 16 };

enum exchange_kind { EXCHANGE_HELLO = 1, EXCHANGE_ANSWER, EXCHANGE_CONFIRMATION, EXCHANGE_REFUSAL };

/* What only a connection's two ends know, but for `prefix`, which names it in the folder. */
struct meeting_secret {
	uint16_t prefix;
	uint8_t password[SECRET_SIZE];
};

/* The file of the listening socket, as each end finds it for itself. */
struct meeting_place {
	uint64_t device, inode;
};

/* A process's own key pair. Its `name` tells it from every other, where process ids cannot. */
struct meeting_identity {
	struct cpace_scalar scalar;
	struct cpace_point name;
};

struct exchange_head {
	uint8_t magic[4];
	uint8_t version, kind;
	uint16_t prefix;
	uint8_t slot; /* which of the prefix's names was called */
	uint8_t keep; /* in a confirmation: 1 when this socket becomes the control channel */
	uint8_t unused[6];
};

struct exchange_message {
	struct exchange_head head;
	struct cpace_point share, name; /* of the sender; zeros in a confirmation */
	uint8_t tag[MAC_SIZE]; /* in a hello, the session's random id */
};

struct exchange_random {
	struct cpace_scalar scalar;
	uint8_t session[MAC_SIZE];
};

/* One end's state. */
struct exchange {
	struct exchange_message hello;
	struct cpace_scalar scalar;
	struct key key;
	/* These count once the other end's tag has been checked. */
	struct cpace_point peer_name;
	uint64_t token; /* names the connection on the control channel; its low 16 bits are the prefix */
};

/* What the two messages that start an exchange are made of. */
struct exchange_setting {
	const struct meeting_identity *identity;
	const struct meeting_secret *secret;
	struct meeting_place place;
	struct exchange_random random;
};

/* Completes an identity whose scalar holds random bytes. */
bool exchange_make_identity(struct meeting_identity *identity);

/* REASON_NONE, REASON_VERSION, or REASON_NOT_MET when `length` received bytes are no message of that kind. */
enum reason exchange_check(const struct exchange_message *message, size_t length, enum exchange_kind kind);
/* The answer to a hello of another version. */
struct exchange_message exchange_refusal(void);

/* The connecting end: fills `hello`, checks the answer, and confirms. Each checked answer is one guess of the peer's.
 */
bool exchange_begin(struct exchange *exchange, const struct exchange_setting *setting, unsigned slot);
bool exchange_take_answer(struct exchange *exchange, const struct meeting_identity *identity,
			  const struct exchange_message *answer);
struct exchange_message exchange_confirm(const struct exchange *exchange, bool keep);

/* The accepting end. Each answer that is sent is one guess of the peer's. */
bool exchange_answer(struct exchange *exchange, const struct exchange_setting *setting,
		     const struct exchange_message *hello, struct exchange_message *answer);
bool exchange_is_confirmed(const struct exchange *exchange, const struct exchange_message *confirmation);
