#include "rstream/base/reason.h"

#include <errno.h>

#define REASON_TEXT(constant, name, words) { name, words },

static const struct {
	const char *name, *words;
} reasons[] = { REASONS(REASON_TEXT) };

const char *path_name(unsigned path)
{
	static const char *const names[] = { "kernel", "shm", "hardware", "sockets", "rxd", "ofi" };

	return path < PATH_COUNT ? names[path] : "unknown";
}

const char *reason_name(unsigned reason)
{
	return reason < REASON_COUNT ? reasons[reason].name : "unknown";
}

const char *reason_words(unsigned reason)
{
	return reason < REASON_COUNT ? reasons[reason].words : "unknown";
}

enum reason reason_of_refusal(long error)
{
	switch (-error) {
	case EMFILE:
	case ENFILE:
	case ENOSPC: /* of epoll's watches */
		return REASON_DESCRIPTORS;
	case ENOMEM:
	case ENOBUFS:
	case EFBIG:
		return REASON_MEMORY;
	default:
		return REASON_SANDBOX;
	}
}
