#include "rstream/base/settings.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "rstream/base/parse.h"
#include "rstream/base/settings_file.h"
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
	settings.network_count = 0;
	while (parse_item(&value, word))
		if (!add_network(word))
			return false;
	return true;
}

static bool read_ports(const char *value, char *word)
{
	settings.port_count = 0;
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

/* Not by snprintf, which would be paged in at the start of every program. */
static bool join_path(char *path, const char *folder, const char *name, size_t length)
{
	const char *slash = *folder && strcmp(folder, "/") != 0 ? "/" : "";

	*path = '\0';
	length = strnlen(name, length);
	if (strlen(folder) + strlen(slash) + length >= SETTING_PATH_SIZE)
		return false;
	*(char *)mempcpy(stpcpy(stpcpy(path, folder), slash), name, length) = '\0';
	return true;
}

/* A path in the file starts from the file's folder, and one in the environment from the current directory. */
static bool find_start(bool in_file, char folder[SETTING_PATH_SIZE])
{
	if (!in_file)
		return sys(getcwd, folder, SETTING_PATH_SIZE) >= 0;
	return join_path(folder, "", settings.config, strrchr(settings.config, '/') - settings.config ?: 1);
}

/* The path is made absolute now, because the program may change its directory. */
static bool read_path(const char *value, bool in_file, char *path)
{
	char folder[SETTING_PATH_SIZE] = "";
	const char *home = secure_getenv("HOME");

	while (parse_is_blank(*value))
		value++;
	size_t length = strlen(value);

	while (length && parse_is_blank(value[length - 1]))
		length--;
	if (home && *home == '/' && strncmp(value, "~/", 2) == 0)
		return join_path(path, home, value + 2, length - 2);
	if (*value != '/' && !find_start(in_file, folder))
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
	{ "FABSOCK_REWRITE", SWITCH, .on = &settings.rewrite },
	{ "FABSOCK_NETWORKS", "a list of up to 64 networks such as 10.0.0.0/8, fd00::/64, !10.0.0.7",
	  .read = read_networks },
	{ "FABSOCK_PORTS", "a list of up to 64 ports from 1 to 65535, such as 6379, 8000-8999, !8080",
	  .read = read_ports },
	{ "FABSOCK_SIDE_PORTS", "one range of ports from 1 to 65535, such as 27000-27099", .read = read_side_ports },
	{ "FABSOCK_ENCRYPT", SWITCH, .on = &settings.encrypt },
	{ "FABSOCK_KEY_FILE", PATH, .path = settings.key_file },
	{ "FABSOCK_MEET", PATH, .path = settings.meet },
	{ "FABSOCK_LOG_FILE", PATH, .path = settings.log_file },
	{ "FABSOCK_LOG", SWITCH, .on = &settings.log },
	/* Those from here on are not offered to someone who misspelt a name. */
	{ "FABSOCK_CONFIG", PATH, .path = settings.config },
	{ "FABSOCK_REPORT", "only what fabsock run --report sets it to", .read = read_report },
	{ "FABSOCK_TEST_IWARP", SWITCH, .on = &settings.test_iwarp },
	{ "FABSOCK_TEST_CHACHA", SWITCH, .on = &settings.test_chacha },
	{ "FABSOCK_TEST_SHORTCUT", SWITCH, .on = &settings.test_shortcut },
	{ "FABSOCK_TEST_CHURN", "a number of microseconds from 0 to 2147483647", .number = &settings.test_churn },
	{ "FABSOCK_TEST_JITTER", "a number from 0 to 2147483647", .number = &sys_jitter },
};

static bool read_value(const struct setting *setting, const char *value, bool in_file, char *word)
{
	uint64_t number;

	if (setting->read)
		return setting->read(value, word);
	if (setting->size)
		return parse_size(word, setting->size);
	if (setting->on)
		return parse_switch(word, setting->on);
	if (setting->path)
		return read_path(value, in_file, setting->path);
	if (!parse_number(word, INT32_MAX, &number))
		return false;
	*setting->number = number;
	return true;
}

/* One line for the user, which grows as far as its room allows. */
struct wording {
	char *text;
	size_t size;
};

__attribute__((format(printf, 2, 3))) static void say(struct wording message, const char *format, ...)
{
	char *end = message.text + strlen(message.text);
	va_list values;

	va_start(values, format);
	vsnprintf(end, message.text + message.size - end, format, values);
	va_end(values);
	for (; *end; end++)
		if ((unsigned char)*end < ' ')
			*end = ' ';
}

static const char *name_in(bool in_file, const struct setting *setting, char name[ITEM_SIZE])
{
	if (!in_file)
		return setting->name;
	parse_word(setting->name + strlen(PREFIX), name);
	return name;
}

static void offer_names(bool in_file, struct wording message)
{
	char name[ITEM_SIZE];

	say(message, "; the settings are");
	for (const struct setting *setting = table; setting->path != settings.config; setting++)
		say(message, "%s %s", setting == table ? "" : ",", name_in(in_file, setting, name));
}

static bool is_empty(const char *value)
{
	while (value && parse_is_blank(*value))
		value++;
	return !value || !*value;
}

static void note_given(const struct setting *setting, const char *value)
{
	say((struct wording){ settings.given, sizeof(settings.given) - 1 }, "%s=%s", setting->name, value);

	size_t length = strlen(settings.given);

	if (length < sizeof(settings.given) - 2)
		settings.given[length] = '\n';
}

static bool apply(const struct setting *setting, const char *value, bool in_file, struct wording error)
{
	char word[ITEM_SIZE], name[ITEM_SIZE];

	if (is_empty(value))
		return true;
	parse_word(value, word);
	if (!read_value(setting, value, in_file, word)) {
		say(error, "%s: \"%s\" is not valid; use %s", name_in(in_file, setting, name), word, setting->valid);
		return false;
	}
	note_given(setting, value);
	settings.log |= setting->path == settings.log_file;
	settings.transport_named |= setting->read == read_transports;
	settings.key_file_named |= setting->path == settings.key_file;
	settings.idle_named |= setting->number == &settings.idle;
	settings.upgrade_after_named |= setting->number == &settings.upgrade_after;
	return true;
}

/* What the two sources say about each row of the table, or NULL. */
struct values {
	const char *environment[ARRAY_LENGTH(table)], *file[ARRAY_LENGTH(table)];
};

static int find_variable(const char *entry, size_t length)
{
	for (size_t index = 0; index < ARRAY_LENGTH(table); index++)
		if (strncmp(entry, table[index].name, length) == 0 && !table[index].name[length])
			return index;
	return -1;
}

/* An unknown name may be someone else's: Kubernetes sets several for a service that is called fabsock. */
static void collect_environment(struct values *values, struct wording warning)
{
	unsigned unknown = 0;

	for (char **entry = environ; entry && *entry; entry++) {
		if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
			continue;
		size_t length = strcspn(*entry, "=");
		int index = find_variable(*entry, length);

		if (index < 0 && !unknown++)
			say(warning, "%.*s", (int)least(length, ITEM_SIZE), *entry);
		if (index >= 0 && !values->environment[index] && (*entry)[length])
			values->environment[index] = *entry + length + 1;
	}
	if (!unknown)
		return;
	if (unknown == 1)
		say(warning, " is not a setting, and is ignored");
	else
		say(warning, " and %u more are not settings, and are ignored", unknown - 1);
	offer_names(false, warning);
}

/* The prefix may stay, so that a line can be copied from an environment file. */
static int find_name(const char *name)
{
	for (size_t index = 0; index < ARRAY_LENGTH(table); index++)
		if (parse_is_name(name, strlen(name), table[index].name + strlen(PREFIX)) ||
		    parse_is_name(name, strlen(name), table[index].name))
			return index;
	return -1;
}

/* The line that last set a row of the table. */
struct origin {
	const char *section;
	unsigned line;
};

/* Returns the line's row of the table, or -1. The check of its value changes `settings`. */
static int check_line(const struct settings_file *file, struct origin *origins, struct wording error)
{
	int index = find_name(file->name);

	if (index < 0) {
		say(error, "\"%.*s\" is not a setting", ITEM_SIZE, file->name);
		offer_names(true, error);
	} else if (table[index].path == settings.config || table[index].read == read_report) {
		say(error, "%s can only be set in the environment", table[index].name);
	} else if (origins[index].line && origins[index].section == file->section) {
		say(error, "%s is already set on line %u", file->name, origins[index].line);
	} else if (apply(&table[index], file->value, true, error)) {
		origins[index] = (struct origin){ file->section, file->line };
		return index;
	}
	return -1;
}

/* Every section is checked, so that any program, and fabsock doctor, finds a mistake in any of them. */
static bool collect_lines(struct settings_file *file, const char *program, struct values *values, struct wording error)
{
	struct origin origins[ARRAY_LENGTH(table)] = { 0 };
	char cause[SETTINGS_ERROR_SIZE] = "";
	int index = 0;

	while (index >= 0 && !file->problem && settings_file_next(file)) {
		index = check_line(file, origins, (struct wording){ cause, sizeof(cause) });
		if (index >= 0 && settings_file_applies(file, program))
			values->file[index] = file->value;
	}

	const char *problem = index < 0 ? cause : file->problem;

	if (problem)
		say(error, "%s:%u: %s", settings.config, file->line, problem);
	return !problem;
}

/* A folder that we may not search, as one that holds a key may be, does not show that there is a file. */
static bool default_file_is_absent(int error)
{
	return error == -ENOENT || error == -ENOTDIR || sys(faccessat, AT_FDCWD, SETTINGS_FILE, F_OK) != 0;
}

static bool collect_file(const char *program, struct values *values, struct wording error, struct wording warning)
{
	int index = find_name("config");
	bool named = !is_empty(values->environment[index]);
	struct settings_file file;

	if (!named)
		strcpy(settings.config, SETTINGS_FILE);
	else if (!apply(&table[index], values->environment[index], false, error))
		return false;
	int result = settings_file_read(&file, settings.config);

	if (result == 0)
		return collect_lines(&file, program, values, error);
	if (named || !default_file_is_absent(result)) {
		say(error, "%s: cannot be the settings file: %s", settings.config, settings_file_error(result));
		return false;
	}
	if (result == -EACCES && !*warning.text)
		say(warning, "%s is ignored, if it exists: this process may not search its folder", SETTINGS_FILE);
	settings.config[0] = '\0';
	return true;
}

static bool apply_all(const struct values *values, struct wording error)
{
	for (size_t index = 0; index < ARRAY_LENGTH(table); index++)
		if (is_empty(values->environment[index]) && !apply(&table[index], values->file[index], true, error))
			return false;
	for (size_t index = 0; index < ARRAY_LENGTH(table); index++)
		if (!apply(&table[index], values->environment[index], false, error))
			return false;
	return true;
}

/* Despite a bad file, the environment can ask to be told of it. */
static void apply_switches(const struct values *values)
{
	char word[ITEM_SIZE];

	for (size_t index = 0; index < ARRAY_LENGTH(table); index++) {
		if (!table[index].on || !values->environment[index])
			continue;
		parse_word(values->environment[index], word);
		parse_switch(word, table[index].on);
	}
}

static void set_defaults(void)
{
	static const struct transport transports[] = {
		{ .path = PATH_SHM }, { .path = PATH_HARDWARE }, { .path = PATH_SOCKETS }, { .path = PATH_RXD }
	};

	memset(&settings, 0, offsetof(struct settings, config));
	memcpy(settings.transports, transports, sizeof(transports));
	settings.transport_count = ARRAY_LENGTH(transports);
	settings.upgrade_after = DEFAULT_UPGRADE_AFTER;
	settings.spin = 50;
	settings.idle = 30;
	settings.encrypt = true;
	/* Unassigned, and above the ephemeral range. */
	settings.side_port_first = 62000;
	settings.side_port_last = 62999;
	settings.memory = UINT64_C(4) << 30;
	default_key_file();
}

bool settings_load_for(const char *program, char *text, size_t size)
{
	struct wording error = { text, size }, warning = { settings.warning, sizeof(settings.warning) };
	const char *slash = strrchr(program, '/');
	struct values values = { 0 };
	int saved = errno;

	*error.text = *warning.text = '\0';
	/* A set-user-ID program must not write a log, or trust a key, where its caller says. */
	if (!getauxval(AT_SECURE))
		collect_environment(&values, warning);
	bool valid = collect_file(slash ? slash + 1 : program, &values, error, warning);

	set_defaults();
	if (!valid)
		apply_switches(&values);
	valid = valid && apply_all(&values, error);
	if (valid && settings.report.token)
		report_join(&settings.report);
	errno = saved;
	return valid;
}

/* The file that was executed: a script rather than its interpreter, and a link rather than its target. */
static const char *own_program(void)
{
	int saved = errno;
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	const char *path = (const char *)getauxval(AT_EXECFN), *launched = getenv(LAUNCH_VARIABLE);

	errno = saved;
	if (launched && *launched)
		return launched + 1;
	if (path && !path_is_of_process(path))
		return path;
	return program_invocation_name ?: "";
}

/* The caller of a set-user-ID program could pick any section by the name of a link. */
static const char *trusted_program(void)
{
	static char target[SETTING_PATH_SIZE];
	int saved = errno;
	bool secure = getauxval(AT_SECURE);

	errno = saved;
	if (!secure)
		return own_program();
	sys(readlinkat, AT_FDCWD, "/proc/self/exe", target, sizeof(target) - 1);
	return target;
}

bool settings_load(char *error, size_t size)
{
	return settings_load_for(trusted_program(), error, size);
}

static bool exists(const char *path)
{
	struct stat file;

	return sys(newfstatat, AT_FDCWD, path, &file, 0) == 0;
}

const char *settings_key_file(void)
{
	if (settings.key_file[0] && (settings.key_file_named || exists(settings.key_file) || !exists(HOST_KEY_FILE)))
		return settings.key_file;
	return HOST_KEY_FILE;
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
