/*
 * An input is read as a settings file, and as an environment with a line for each variable. Either way it gives
 * settings within their limits, or a one-line error.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "rstream/base/settings.h"
#include "tests/fuzz/fuzz.h"

enum { MOST_VARIABLES = 16 };

static void check_settings(void)
{
	char name[TRANSPORT_NAME_SIZE];

	fuzz_check(settings.transport_count <= MAX_TRANSPORTS);
	for (unsigned i = 0; i < settings.transport_count; i++) {
		fuzz_check(settings.transports[i].path > PATH_KERNEL && settings.transports[i].path < PATH_COUNT);
		fuzz_check(strnlen(settings.transports[i].provider, PROVIDER_NAME_SIZE) < PROVIDER_NAME_SIZE);
		fuzz_check(*transport_name(&settings.transports[i], name));
	}
	fuzz_check(settings.side_port_first <= settings.side_port_last);
	fuzz_check(!settings.side_port_first == !settings.side_port_last);
	fuzz_check(strnlen(settings.key_file, SETTING_PATH_SIZE) < SETTING_PATH_SIZE);
	fuzz_check(!settings.key_file[0] || settings.key_file[0] == '/');

	enum reason excluded = settings_exclude(&(struct tuple){ .local_port = 80, .peer_port = 40000 });

	fuzz_check(excluded == REASON_NONE || excluded == REASON_PORT || excluded == REASON_NETWORK);
}

static bool is_one_line(const char *text, size_t size)
{
	return strnlen(text, size) < size && !strchr(text, '\n');
}

static void load_from(char **variables)
{
	char **saved = environ, error[256];

	environ = variables;
	bool valid = settings_load_for("nginx", error, sizeof error);

	environ = saved;
	if (valid)
		check_settings();
	fuzz_check(valid == !error[0] && is_one_line(error, sizeof error));
	fuzz_check(is_one_line(settings.warning, sizeof settings.warning));
}

static void read_as_file(const uint8_t *data, size_t size)
{
	int fd = memfd_create("settings", 0);
	char variable[64];

	fuzz_check(write(fd, data, size) == (ssize_t)size);
	snprintf(variable, sizeof variable, "FABSOCK_CONFIG=/proc/self/fd/%d", fd);
	load_from((char *[]){ variable, NULL });
	close(fd);
}

static void read_as_environment(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size), *rest = text;
	/* The first of a name counts, so no input chooses a file. */
	char *variables[MOST_VARIABLES + 1] = { strdup("FABSOCK_CONFIG=/dev/null") };

	/* A valid FABSOCK_REPORT would reach for another process's tally. */
	for (int count = 1; rest && count < MOST_VARIABLES;) {
		char *line = strsep(&rest, "\n");

		if (!strstr(line, "FABSOCK_REPORT"))
			variables[count++] = strdup(line);
	}
	load_from(variables);
	for (char **variable = variables; *variable; variable++)
		free(*variable);
	free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	read_as_file(data, size);
	read_as_environment(data, size);
	return 0;
}
