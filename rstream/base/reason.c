#include "rstream/base/reason.h"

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
