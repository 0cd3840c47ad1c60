#include <arpa/inet.h>
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "rstream/base/log.h"
#include "rstream/base/settings.h"

static char error[SETTINGS_ERROR_SIZE];

static bool load(const char *name, const char *value)
{
	clearenv();
	setenv("HOME", "/home/user", 1);
	setenv(name, value, 1);
	return settings_load(error, sizeof(error));
}

static struct tuple tuple_to(const char *peer, uint16_t local_port, uint16_t peer_port)
{
	struct tuple tuple = { .local = IN6ADDR_LOOPBACK_INIT, .local_port = local_port, .peer_port = peer_port };

	assert_int_equal(inet_pton(AF_INET6, peer, &tuple.peer), 1);
	return tuple;
}

static enum reason verdict(const char *peer, uint16_t local_port, uint16_t peer_port)
{
	struct tuple tuple = tuple_to(peer, local_port, peer_port);

	return settings_exclude(&tuple);
}

static void an_empty_value_is_the_default(void **state)
{
	(void)state;
	assert_true(load("FABSOCK_TRANSPORT", " "));
	assert_int_equal(settings.transport_count, 4);
	assert_int_equal(settings.upgrade_after, 128);
	assert_string_equal(settings.key_file, "/home/user/.config/fabsock/key");
	assert_false(settings.log || report_wanted() || settings_name_networks());
	assert_int_equal(verdict("::1", 1, 2), REASON_NONE);
}

static void lists_are_read_as_typed(void **state)
{
	char name[TRANSPORT_NAME_SIZE];

	(void)state;
	assert_true(load("FABSOCK_TRANSPORT", " RXD , Ofi: TCP shm,,rxd,\r\n"));
	assert_int_equal(settings.transport_count, 3);
	assert_string_equal(transport_name(&settings.transports[0], name), "rxd");
	assert_string_equal(transport_name(&settings.transports[1], name), "ofi:tcp");
	assert_string_equal(transport_name(&settings.transports[2], name), "shm");
	assert_true(load("FABSOCK_TRANSPORT", "kernel"));
	assert_int_equal(settings.transport_count, 0);
}

static void sizes_take_units(void **state)
{
	static const char *const forms[] = { "2097152", "2048k", "2M", " 2 MB ", "2MiB" };

	(void)state;
	for (size_t index = 0; index < ARRAY_LENGTH(forms); index++) {
		assert_true(load("FABSOCK_MEMORY", forms[index]));
		assert_int_equal(settings.memory, 2 << 20);
	}
}

static void ports_choose_streams(void **state)
{
	(void)state;
	assert_true(load("FABSOCK_PORTS", "6379, 8000 - 8999 ! 8080,"));
	assert_int_equal(verdict("::1", 6379, 40000), REASON_NONE);
	assert_int_equal(verdict("::1", 40000, 8999), REASON_NONE);
	assert_int_equal(verdict("::1", 40000, 9000), REASON_PORT);
	assert_int_equal(verdict("::1", 6379, 8080), REASON_PORT);
	assert_true(load("FABSOCK_PORTS", "!22"));
	assert_int_equal(verdict("::1", 40000, 80), REASON_NONE);
	assert_int_equal(verdict("::1", 22, 40000), REASON_PORT);
}

static void networks_choose_streams(void **state)
{
	(void)state;
	assert_true(load("FABSOCK_NETWORKS", "10.16.0.0/12 FD00:: / 64 ::1, !10.16.0.7"));
	assert_true(settings_name_networks());
	assert_int_equal(verdict("::ffff:10.31.255.255", 1, 2), REASON_NONE);
	assert_int_equal(verdict("::ffff:10.32.0.0", 1, 2), REASON_NETWORK);
	assert_int_equal(verdict("::ffff:10.16.0.7", 1, 2), REASON_NETWORK);
	assert_int_equal(verdict("fd00::9", 1, 2), REASON_NONE);
	assert_int_equal(verdict("fd00:0:0:1::9", 1, 2), REASON_NETWORK);
	assert_int_equal(verdict("::1", 1, 2), REASON_NONE);
}

static void paths_become_absolute(void **state)
{
	(void)state;
	assert_int_equal(chdir("/usr"), 0);
	assert_true(load("FABSOCK_KEY_FILE", "My Key\r"));
	assert_string_equal(settings.key_file, "/usr/My Key");
	assert_true(load("FABSOCK_KEY_FILE", "~/key"));
	assert_string_equal(settings.key_file, "/home/user/key");
	assert_true(load("XDG_CONFIG_HOME", "/config"));
	assert_string_equal(settings.key_file, "/config/fabsock/key");
}

static void bad_settings_are_named_in_one_line(void **state)
{
	static const char *const cases[][3] = {
		{ "FABSOCK_TRANSPORT", "shm,smh", "\"smh\" is not valid; use a list of up to 8 of shm, hardware" },
		{ "FABSOCK_TRANSPORT", "ofi", "\"ofi\"" },
		{ "FABSOCK_TRANSPORT", "ofi:", "\"ofi:\"" },
		{ "FABSOCK_TRANSPORT", "kernel,shm", "last" },
		{ "FABSOCK_TRANSPORT", "ofi:a,ofi:b,ofi:c,ofi:d,ofi:e,ofi:f,ofi:g,ofi:h,ofi:i", "\"ofi:i\"" },
		{ "FABSOCK_UPGRADE_AFTER", "-1", "number" },
		{ "FABSOCK_UPGRADE_AFTER", "1\n0", "number" },
		{ "FABSOCK_UPGRADE_WAIT", "18446744073709551617", "milliseconds" },
		{ "FABSOCK_MEMORY", "99999999999T", "512M" },
		{ "FABSOCK_REQUIRE", "maybe", "yes" },
		{ "FABSOCK_PORTS", "80,65536", "\"65536\"" },
		{ "FABSOCK_PORTS", "90-80", "\"90-80\"" },
		{ "FABSOCK_SIDE_PORTS", "1-2,3-4", "one range" },
		{ "FABSOCK_NETWORKS", "10.0.0.0/33", "10.0.0.0/8" },
		{ "FABSOCK_TRANSPORTS", "shm", "FABSOCK_LOG_FILE, FABSOCK_LOG" },
		{ "FABSOCK_", "1", "not a setting" },
	};

	(void)state;
	for (size_t index = 0; index < ARRAY_LENGTH(cases); index++) {
		assert_false(load(cases[index][0], cases[index][1]));
		assert_ptr_equal(strstr(error, cases[index][0]), error);
		assert_non_null(strstr(error, cases[index][2]));
		assert_null(strchr(error, '\n'));
	}
}

static void the_trace_goes_to_its_file_and_keeps_errno(void **state)
{
	char path[] = "/tmp/fabsock-log-XXXXXX", text[256] = "";
	struct tuple tuple = tuple_to("::ffff:192.0.2.1", 1, 80);
	int fd = mkstemp(path);

	(void)state;
	assert_true(load("FABSOCK_LOG_FILE", path));
	errno = EDOM;
	log_trace(&tuple, "step %d", 7);
	assert_int_equal(errno, EDOM);
	setenv("FABSOCK_LOG", "off", 1);
	assert_true(settings_load(error, sizeof(error)));
	log_trace(NULL, "unwanted");
	unlink(path);
	assert_true(read(fd, text, sizeof(text) - 1) > 0);
	close(fd);
	assert_string_equal(strstr(text, " [::1]"), " [::1]:1 -> 192.0.2.1:80: step 7\n");
}

static void an_alert_survives_a_closed_stderr(void **state)
{
	int ends[2], saved = dup(STDERR_FILENO);

	(void)state;
	assert_int_equal(pipe(ends), 0);
	dup2(ends[1], STDERR_FILENO);
	close(ends[0]);
	close(ends[1]);
	errno = EDOM;
	log_alert(NULL, "%2000s", "nobody reads this");
	assert_int_equal(errno, EDOM);
	dup2(saved, STDERR_FILENO);
	close(saved);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(an_empty_value_is_the_default),
		cmocka_unit_test(lists_are_read_as_typed),
		cmocka_unit_test(sizes_take_units),
		cmocka_unit_test(ports_choose_streams),
		cmocka_unit_test(networks_choose_streams),
		cmocka_unit_test(paths_become_absolute),
		cmocka_unit_test(bad_settings_are_named_in_one_line),
		cmocka_unit_test(the_trace_goes_to_its_file_and_keeps_errno),
		cmocka_unit_test(an_alert_survives_a_closed_stderr),
	};

	/* The tests clear the environment, where cmocka would look for this. */
	cmocka_set_message_output(CM_OUTPUT_TAP);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
