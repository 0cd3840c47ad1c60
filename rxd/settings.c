#include "rxd/settings.h"

#include "rxd/packet.h"

#include <rdma/providers/fi_log.h>
#include <stdio.h>
#include <stdlib.h>

static const struct number {
	const char *name, *help;
	size_t offset;
	int fallback, least, most;
} numbers[] = {
	{ "window", "Packets that may be unacknowledged, for each connection", offsetof(struct rxd_settings, window),
	  1024, 1, WINDOW_LIMIT },
	{ "retries", "Timeouts in a row after which a peer counts as dead", offsetof(struct rxd_settings, retries), 24,
	  0, 1000000 },
	{ "spin_count", "Times that a blocking call looks for packets before it sleeps",
	  offsetof(struct rxd_settings, spin_count), 50, 0, 100000000 },
	{ "peer_limit", "Connections that one fabric may have", offsetof(struct rxd_settings, peer_limit), 65536, 1,
	  100000000 },
	{ "packet_size", "Largest packet in bytes; the path's MTU may make it smaller",
	  offsetof(struct rxd_settings, packet_size), PACKET_SIZE_LIMIT, PACKET_SIZE_MINIMUM, PACKET_SIZE_LIMIT },
};

enum { NUMBER_COUNT = sizeof(numbers) / sizeof(*numbers) };

/* They are declared as strings because libfabric reads a mistyped number as 0. */
static void define_all(void)
{
	for (const struct number *number = numbers; number < numbers + NUMBER_COUNT; number++)
		fi_param_define(&rxd_provider, number->name, FI_PARAM_STRING, "%s (%d to %d, default %d)", number->help,
				number->least, number->most, number->fallback);
	fi_param_define(&rxd_provider, "carrier", FI_PARAM_STRING,
			"Provider whose FI_EP_DGRAM endpoints carry the packets (default: UDP sockets of our own)");
}

static bool is_defined(struct fi_provider *provider, const char *name)
{
	char *ignored;

	return fi_param_get_str(provider, name, &ignored) != -FI_ENOENT;
}

/* A program may call us before libfabric has started, and starting would lose the definitions. */
void rxd_settings_define(void)
{
	if (is_defined(NULL, "provider") && !is_defined(&rxd_provider, "carrier"))
		define_all();
}

static const char *text_of(const char *name)
{
	char variable[FI_NAME_MAX], *text = NULL;

	if (fi_param_get_str(&rxd_provider, name, &text) == -FI_ENOENT) {
		snprintf(variable, sizeof(variable), "FI_%s_%s", rxd_provider.name, name);
		for (char *letter = variable; *letter; letter++)
			*letter += *letter >= 'a' && *letter <= 'z' ? 'A' - 'a' : 0; /* whatever the locale */
		text = getenv(variable);
	}
	return text ? text : "";
}

int rxd_settings_read(struct rxd_settings *settings)
{
	for (const struct number *number = numbers; number < numbers + NUMBER_COUNT; number++) {
		const char *text = text_of(number->name);
		char *end = NULL;
		long value = *text ? strtol(text, &end, 10) : number->fallback;

		if ((end && *end) || value < number->least || value > number->most) {
			FI_WARN(&rxd_provider, FI_LOG_CORE, "%s must be a number from %d to %d, not \"%s\"\n",
				number->name, number->least, number->most, text);
			return -FI_EINVAL;
		}
		*(int *)(void *)((char *)settings + number->offset) = value;
	}
	snprintf(settings->carrier, sizeof(settings->carrier), "%s", text_of("carrier"));
	return 0;
}
