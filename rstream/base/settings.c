#include "rstream/base/settings.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "rstream/base/parse.h"
#include "rstream/base/sys.h"

#define PREFIX "FABSOCK_"
#define SWITCH "1, on, yes, true, 0, off, no or false"
#define PATH "a path of fewer than 1024 bytes"

struct settings settings;

static bool add_transport(const char *item)
{
	struct transport transport = { .path = PATH_SHM };
	const char *provider = item + strlen("ofi:");

	if (strncmp(item, "ofi:", strlen("ofi:")) == 0) {
		size_t length = strspn(provider, "abcdefghijklmnopqrstuvwxyz0123456789_;");

		if (!length || provider[length] || length >= PROVIDER_NAME_SIZE)
			return false;
		transport.path = PATH_OFI;
		memcpy(transport.provider, provider, length);
	} else {
		while (transport.path < PATH_OFI && strcmp(item, path_name(transport.path)) != 0)
			transport.path++;
		if (transport.path == PATH_OFI)
			return false;
	}
	for (unsigned index = 0; index < settings.transport_count; index++)
		if (memcmp(&settings.transports[index], &transport, sizeof(transport)) == 0)
			return true;
	if (settings.transport_count == MAX_TRANSPORTS)
		return false;
	settings.transports[settings.transport_count++] = transport;
	return true;
}

/* Each reader takes a value that is not empty. On failure `word` holds the part to blame. */
static bool read_transports(const char *value, char *word)
{
	settings.transport_count = 0;
	if (!parse_item(&value, word))
		return false;
	do {
		if (strcmp(word, "kernel") == 0)
			return !parse_item(&value, word);
		if (!add_transport(word))
			return false;
	} while (parse_item(&value, word));
	return true;
}

static bool add_network(const char *item)
{
	struct network network = { .excluded = *item == '!' };
	char host[ITEM_SIZE];
	const char *slash = strchrnul(item += network.excluded, '/');
	uint64_t width = 128, bits;

	snprintf(host, sizeof(host), "%.*s", (int)(slash - item), item);
	if (inet_pton(AF_INET, host, &network.address.s6_addr[12]) == 1) {
		network.address.s6_addr[10] = network.address.s6_addr[11] = 0xff;
		width = 32;
	} else if (inet_pton(AF_INET6, host, &network.address) != 1) {
		return false;
	}
	bits = width;
	if ((*slash && !parse_number(slash + 1, width, &bits)) || settings.network_count == MAX_NETWORKS)
		return false;
	network.bits = 128 - width + bits;
	settings.networks[settings.network_count++] = network;
	return true;
}

static bool read_networks(const char *value, char *word)
{
	while (parse_item(&value, word))
		if (!add_network(word))
			return false;
	return true;
}

static bool read_ports(const char *value, char *word)
{
	while (parse_item(&value, word)) {
		struct port_range range = { .excluded = *word == '!' };

		if (!parse_ports(word + range.excluded, &range.first, &range.last) ||
		    settings.port_count == MAX_PORT_RANGES)
			return false;
		settings.ports[settings.port_count++] = range;
	}
	return true;
}

static bool read_side_ports(const char *value, char *word)
{
	return parse_item(&value, word) && parse_ports(word, &settings.side_port_first, &settings.side_port_last) &&
	       !parse_item(&value, word);
}

static bool read_report(const char *value, char *word)
{
	uint64_t *fields[] = { &settings.report.segment, &settings.report.socket, &settings.report.token };

	for (size_t index = 0; index < ARRAY_LENGTH(fields); index++)
		if (!parse_item(&value, word) || !parse_number(word, UINT64_MAX, fields[index]))
			return false;
	return true;
}

static bool join_path(char *path, const char *folder, const char *name, size_t length)
{
	const char *slash = *folder && strcmp(folder, "/") != 0 ? "/" : "";

	if (snprintf(path, SETTING_PATH_SIZE, "%s%s%.*s", folder, slash, (int)length, name) < SETTING_PATH_SIZE)
		return true;
	*path = '\0';
	return false;
}

/* The path is made absolute now, because the program may change its directory. */
static bool read_path(const char *value, char *path)
{
	char folder[SETTING_PATH_SIZE] = "";
	const char *home = getenv("HOME");

	while (parse_is_blank(*value))
		value++;
	size_t length = strlen(value);

	while (length && parse_is_blank(value[length - 1]))
		length--;
	if (home && *home == '/' && strncmp(value, "~/", 2) == 0)
		return join_path(path, home, value + 2, length - 2);
	if (*value != '/' && sys(getcwd, folder, sizeof(folder)) < 0)
		return false;
	return join_path(path, folder, value, length);
}

static void default_key_file(void)
{
	const char *config = secure_getenv("XDG_CONFIG_HOME"), *home = secure_getenv("HOME");

	if (config && *config == '/')
		join_path(settings.key_file, config, "fabsock/key", SETTING_PATH_SIZE);
	else if (home && *home == '/')
		join_path(settings.key_file, home, ".config/fabsock/key", SETTING_PATH_SIZE);
}

/* One of the last five members is set. They are read in this order, so FABSOCK_LOG has the last word. */
static const struct setting {
	const char *name, *valid;
	bool (*read)(const char *value, char *word);
	uint32_t *number;
	uint64_t *size;
	bool *on;
	char *path;
} table[] = {
	{ "FABSOCK_TRANSPORT",
	  "a list of up to 8 of shm, hardware, sockets, rxd and ofi:PROVIDER; kernel may come last",
	  .read = read_transports },
	{ "FABSOCK_UPGRADE_AFTER", "a number of calls from 0 to 2147483647", .number = &settings.upgrade_after },
	{ "FABSOCK_UPGRADE_WAIT", "a number of milliseconds from 0 to 2147483647", .number = &settings.upgrade_wait },
	{ "FABSOCK_SPIN", "a number of microseconds from 0 to 2147483647", .number = &settings.spin },
	{ "FABSOCK_IDLE", "a number of seconds from 0 to 2147483647", .number = &settings.idle },
	{ "FABSOCK_MEMORY", "a size such as 1048576, 512M or 4G", .size = &settings.memory },
	{ "FABSOCK_REQUIRE", SWITCH, .on = &settings.require },
	{ "FABSOCK_NETWORKS", "a list of up to 64 networks such as 10.0.0.0/8, fd00::/64, !10.0.0.7",
	  .read = read_networks },
	{ "FABSOCK_PORTS", "a list of up to 64 ports from 1 to 65535, such as 6379, 8000-8999, !8080",
	  .read = read_ports },
	{ "FABSOCK_SIDE_PORTS", "one range of ports from 1 to 65535, such as 27000-27099", .read = read_side_ports },
	{ "FABSOCK_KEY_FILE", PATH, .path = settings.key_file },
	{ "FABSOCK_MEET", PATH, .path = settings.meet },
	{ "FABSOCK_LOG_FILE", PATH, .path = settings.log_file },
	{ "FABSOCK_LOG", SWITCH, .on = &settings.log },
	/* Those from here on are not offered to someone who misspelt a name. */
	{ "FABSOCK_REPORT", "only what fabsock run --report sets it to", .read = read_report },
	{ "FABSOCK_TEST_IWARP", SWITCH, .on = &settings.test_iwarp },
	{ "FABSOCK_TEST_CHURN", "a number of microseconds from 0 to 2147483647", .number = &settings.test_churn },
};

static bool read_value(const struct setting *setting, const char *value, char *word)
{
	uint64_t number;

	if (setting->read)
		return setting->read(value, word);
	if (setting->size)
		return parse_size(word, setting->size);
	if (setting->on)
		return parse_switch(word, setting->on);
	if (setting->path)
		return read_path(value, setting->path);
	if (!parse_number(word, INT32_MAX, &number))
		return false;
	*setting->number = number;
	return true;
}

static bool apply(const struct setting *setting, char *error, size_t size)
{
	const char *value = getenv(setting->name) ?: "";
	char word[ITEM_SIZE];

	parse_word(value, word);
	if (!*word)
		return true;
	if (!read_value(setting, value, word)) {
		for (char *character = word; *character; character++)
			if ((unsigned char)*character < ' ')
				*character = ' ';
		snprintf(error, size, "%s: \"%s\" is not valid; use %s", setting->name, word, setting->valid);
		return false;
	}
	settings.log |= setting->path == settings.log_file;
	settings.transport_named |= setting->read == read_transports;
	settings.upgrade_after_named |= setting->number == &settings.upgrade_after;
	return true;
}

static bool check_name(const char *entry, char *error, size_t size)
{
	size_t length = strcspn(entry, "=\n");

	for (size_t index = 0; index < ARRAY_LENGTH(table); index++)
		if (strncmp(entry, table[index].name, length) == 0 && !table[index].name[length])
			return true;
	size_t used =
		snprintf(error, size, "%.*s is not a setting; the settings are", (int)least(length, ITEM_SIZE), entry);

	for (size_t index = 0; table[index].read != read_report && used < size; index++)
		used += snprintf(error + used, size - used, "%s %s", index ? "," : "", table[index].name);
	return false;
}

static bool read_environment(char *error, size_t size)
{
	bool any = false;

	for (char **entry = environ; entry && *entry; entry++) {
		if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
			continue;
		if (!check_name(*entry, error, size))
			return false;
		any = true;
	}
	for (size_t index = 0; any && index < ARRAY_LENGTH(table); index++)
		if (!apply(&table[index], error, size))
			return false;
	return true;
}

bool settings_load(char *error, size_t size)
{
	int saved = errno;

	settings = (struct settings){
		.transports = { { .path = PATH_SHM },
				{ .path = PATH_HARDWARE },
				{ .path = PATH_SOCKETS },
				{ .path = PATH_RXD } },
		.transport_count = 4,
		.upgrade_after = 128,
		.spin = 50,
		.idle = 30,
		.memory = UINT64_C(4) << 30,
	};
	default_key_file();
	/* A set-user-ID program must not write a log, or trust a key, where its caller says. */
	bool valid = getauxval(AT_SECURE) || read_environment(error, size);

	if (valid && settings.report.token)
		report_join(&settings.report);
	errno = saved;
	return valid;
}

const char *transport_name(const struct transport *transport, char text[TRANSPORT_NAME_SIZE])
{
	if (transport->path == PATH_OFI)
		snprintf(text, TRANSPORT_NAME_SIZE, "ofi:%.*s", PROVIDER_NAME_SIZE, transport->provider);
	else
		snprintf(text, TRANSPORT_NAME_SIZE, "%s", path_name(transport->path));
	return text;
}

static bool in_network(const struct network *network, const struct in6_addr *address)
{
	unsigned whole = network->bits / 8, rest = network->bits % 8;

	return memcmp(&network->address, address, whole) == 0 &&
	       (!rest || !((network->address.s6_addr[whole] ^ address->s6_addr[whole]) >> (8 - rest)));
}

static bool allows_address(const struct in6_addr *address)
{
	bool allowed = !settings_name_networks();

	for (unsigned index = 0; index < settings.network_count; index++) {
		if (!in_network(&settings.networks[index], address))
			continue;
		if (settings.networks[index].excluded)
			return false;
		allowed = true;
	}
	return allowed;
}

static bool in_range(const struct port_range *range, uint16_t port)
{
	return port >= range->first && port <= range->last;
}

/* Either port decides, so both ends come to the same answer. */
static bool allows_ports(const struct tuple *tuple)
{
	bool limited = false, listed = false;

	for (unsigned index = 0; index < settings.port_count; index++) {
		const struct port_range *range = &settings.ports[index];
		bool matches = in_range(range, tuple->local_port) || in_range(range, tuple->peer_port);

		if (matches && range->excluded)
			return false;
		limited |= !range->excluded;
		listed |= matches;
	}
	return listed || !limited;
}

enum reason settings_exclude(const struct tuple *tuple)
{
	if (!allows_ports(tuple))
		return REASON_PORT;
	return allows_address(&tuple->peer) ? REASON_NONE : REASON_NETWORK;
}

bool settings_name_networks(void)
{
	for (unsigned index = 0; index < settings.network_count; index++)
		if (!settings.networks[index].excluded)
			return true;
	return false;
}
