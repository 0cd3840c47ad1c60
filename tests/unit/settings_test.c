#include <arpa/inet.h>
#include <sys/stat.h>

#include "rstream/base/log.h"
#include "rstream/base/settings.h"
#include "rstream/base/settings_file.h"
#include "tests/lib/unit.h"

static char error[SETTINGS_ERROR_SIZE];

static bool load(const char *name, const char *value)
{
	clearenv();
	setenv("HOME", "/home/user", 1);
	setenv("FABSOCK_CONFIG", "/dev/null", 1);
	setenv(name, value, 1);
	return settings_load(error, sizeof(error));
}

static char folder[] = "/tmp/fabsock-settings-XXXXXX", config[sizeof(folder) + 16];

static int make_folder(void **state)
{
	(void)state;
	return !mkdtemp(folder) || snprintf(config, sizeof(config), "%s/fabsock.conf", folder) < 0;
}

static int remove_folder(void **state)
{
	(void)state;
	unlink(config);
	return rmdir(folder);
}

static bool load_bytes(const char *program, const char *bytes, size_t length)
{
	FILE *file = fopen(config, "w");

	assert_int_equal(fwrite(bytes, 1, length, file), length);
	assert_int_equal(fclose(file), 0);
	clearenv();
	setenv("FABSOCK_CONFIG", config, 1);
	return settings_load_for(program, error, sizeof(error));
}

static bool load_file(const char *program, const char *text)
{
	return load_bytes(program, text, strlen(text));
}

static void assert_error(const char *after_path)
{
	char start[SETTINGS_ERROR_SIZE];
	int length = snprintf(start, sizeof(start), "%s%s", config, after_path);

	assert_null(strchr(error, '\n'));
	error[length] = '\0';
	assert_string_equal(error, start);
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

TEST(an_empty_value_is_the_default)
{
	assert_true(load("FABSOCK_TRANSPORT", " "));
	assert_int_equal(settings.transport_count, 4);
	assert_int_equal(settings.upgrade_after, 128);
	assert_string_equal(settings.key_file, "/home/user/.config/fabsock/key");
	assert_false(settings.log || report_wanted() || settings_name_networks());
	assert_int_equal(verdict("::1", 1, 2), REASON_NONE);
}

TEST(lists_are_read_as_typed)
{
	char name[TRANSPORT_NAME_SIZE];

	assert_true(load("FABSOCK_TRANSPORT", " RXD , Ofi: TCP shm,,rxd,\r\n"));
	assert_int_equal(settings.transport_count, 3);
	assert_string_equal(transport_name(&settings.transports[0], name), "rxd");
	assert_string_equal(transport_name(&settings.transports[1], name), "ofi:tcp");
	assert_string_equal(transport_name(&settings.transports[2], name), "shm");
	assert_true(load("FABSOCK_TRANSPORT", "kernel"));
	assert_int_equal(settings.transport_count, 0);
}

TEST(sizes_take_units)
{
	static const char *const forms[] = { "2097152", "2048k", "2M", " 2 MB ", "2MiB" };

	for (size_t index = 0; index < ARRAY_LENGTH(forms); index++) {
		assert_true(load("FABSOCK_MEMORY", forms[index]));
		assert_int_equal(settings.memory, 2 << 20);
	}
}

TEST(ports_choose_streams)
{
	assert_true(load("FABSOCK_PORTS", "6379, 8000 - 8999 ! 8080,"));
	assert_int_equal(verdict("::1", 6379, 40000), REASON_NONE);
	assert_int_equal(verdict("::1", 40000, 8999), REASON_NONE);
	assert_int_equal(verdict("::1", 40000, 9000), REASON_PORT);
	assert_int_equal(verdict("::1", 6379, 8080), REASON_PORT);
	assert_true(load("FABSOCK_PORTS", "!22"));
	assert_int_equal(verdict("::1", 40000, 80), REASON_NONE);
	assert_int_equal(verdict("::1", 22, 40000), REASON_PORT);
}

TEST(networks_choose_streams)
{
	assert_true(load("FABSOCK_NETWORKS", "10.16.0.0/12 FD00:: / 64 ::1, !10.16.0.7"));
	assert_true(settings_name_networks());
	assert_int_equal(verdict("::ffff:10.31.255.255", 1, 2), REASON_NONE);
	assert_int_equal(verdict("::ffff:10.32.0.0", 1, 2), REASON_NETWORK);
	assert_int_equal(verdict("::ffff:10.16.0.7", 1, 2), REASON_NETWORK);
	assert_int_equal(verdict("fd00::9", 1, 2), REASON_NONE);
	assert_int_equal(verdict("fd00:0:0:1::9", 1, 2), REASON_NETWORK);
	assert_int_equal(verdict("::1", 1, 2), REASON_NONE);
}

TEST(paths_become_absolute)
{
	assert_int_equal(chdir("/usr"), 0);
	assert_true(load("FABSOCK_KEY_FILE", "My Key\r"));
	assert_string_equal(settings.key_file, "/usr/My Key");
	assert_true(load("FABSOCK_KEY_FILE", "~/key"));
	assert_string_equal(settings.key_file, "/home/user/key");
	assert_true(load("XDG_CONFIG_HOME", "/config"));
	assert_string_equal(settings.key_file, "/config/fabsock/key");
}

TEST(bad_settings_are_named_in_one_line)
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
		{ "FABSOCK_ENCRYPT", "never", "off" },
		{ "FABSOCK_PORTS", "80,65536", "\"65536\"" },
		{ "FABSOCK_PORTS", "90-80", "\"90-80\"" },
		{ "FABSOCK_SIDE_PORTS", "1-2,3-4", "one range" },
		{ "FABSOCK_NETWORKS", "10.0.0.0/33", "10.0.0.0/8" },
	};

	for (size_t index = 0; index < ARRAY_LENGTH(cases); index++) {
		assert_false(load(cases[index][0], cases[index][1]));
		assert_ptr_equal(strstr(error, cases[index][0]), error);
		assert_non_null(strstr(error, cases[index][2]));
		assert_null(strchr(error, '\n'));
	}
}

TEST(unknown_variables_give_one_warning)
{
	assert_true(load("FABSOCK_TRANSPORTS", "shm"));
	assert_int_equal(settings.transport_count, 4);
	assert_ptr_equal(strstr(settings.warning, "FABSOCK_TRANSPORTS is not a setting"), settings.warning);
	assert_non_null(strstr(settings.warning, "FABSOCK_LOG_FILE, FABSOCK_LOG"));
	setenv("FABSOCK_PORT", "tcp://10.0.0.1:80", 1);
	setenv("FABSOCK_SERVICE_HOST", "10.0.0.1", 1);
	setenv("FABSOCK_SPIN", "7", 1);
	assert_true(settings_load(error, sizeof(error)));
	assert_int_equal(settings.spin, 7);
	assert_non_null(strstr(settings.warning, "FABSOCK_TRANSPORTS and 2 more are not settings"));
	assert_true(load("FABSOCK_SPIN", "7"));
	assert_string_equal(settings.warning, "");
}

TEST(what_the_user_named_is_known)
{
	assert_true(load("FABSOCK_UPGRADE_AFTER", "128"));
	assert_true(settings.upgrade_after_named && !settings.transport_named);
	assert_true(load_file("nginx", "transport = shm\n[postgres]\nupgrade_after = 0\n"));
	assert_true(settings.transport_named && !settings.upgrade_after_named);
}

TEST(sections_override_the_top_for_their_programs)
{
	static const char text[] = "ports = 80\nspin = 1\n"
				   "[nginx, haproxy]\nports = 443\nidle = 5\n"
				   "[nginx-debug]\nspin = 9\nlog = on\n"
				   "[haproxy]\nidle =\n";

	assert_true(load_file("/usr/sbin/nginx", text));
	assert_int_equal(verdict("::1", 443, 40000), REASON_NONE);
	assert_int_equal(verdict("::1", 80, 40000), REASON_PORT);
	assert_true(settings.spin == 1 && settings.idle == 5 && !settings.log);
	assert_true(load_file("haproxy", text));
	assert_true(settings.ports[0].first == 443 && settings.idle == 30);
	assert_true(load_file("ngin", text));
	assert_true(settings.port_count == 1 && settings.ports[0].first == 80 && settings.idle == 30);
	assert_true(load_file("", "[settings_test]\nspin = 3"));
	assert_true(settings_load(error, sizeof(error)));
	assert_int_equal(settings.spin, 3);
}

TEST(the_environment_wins)
{
	assert_true(load_file("nginx", "log = off\nspin = 1\nidle = 2\n[nginx]\nports = 80\n"));
	setenv("FABSOCK_PORTS", "443", 1);
	setenv("FABSOCK_LOG_FILE", "/dev/null", 1);
	setenv("FABSOCK_IDLE", "", 1);
	assert_true(settings_load_for("nginx", error, sizeof(error)));
	assert_true(settings.port_count == 1 && settings.ports[0].first == 443);
	assert_true(settings.log && settings.spin == 1 && settings.idle == 2);
}

TEST(the_file_is_read_as_people_save_it)
{
	static const char *const forms[] = {
		"[nginx]\nupgrade_after = 7\nports = 80,443\n",
		"\xef\xbb\xbf[nginx]\r\nupgrade_after = 7\r\n\r\nports = 80,443",
		"[nginx]\rupgrade_after=7\rports=80 443\r",
		"# caf\xe9\n\n  ; note\n\t[ NGINX ] # web\n\tUpgrade-After\t=\t7 # calls\nPORTS = 80, 443,  \n\n",
		"[nginx]\nFABSOCK_UPGRADE_AFTER=\"7\"\nfabsock_ports = '80,443' ; both\n",
		"\ufeff#\n\ufeff[nginx]\nupgrade_after\u00a0=\u00a07\nports = 80,\u00a0443\n",
	};

	for (size_t index = 0; index < ARRAY_LENGTH(forms); index++) {
		assert_true(load_file("nginx", forms[index]));
		assert_int_equal(settings.upgrade_after, 7);
		assert_true(settings.port_count == 2 && settings.ports[0].last == 80 && settings.ports[1].first == 443);
	}
}

TEST(paths_in_the_file_start_from_its_folder)
{
	assert_true(load_file("nginx", "key_file = My Key#1 # ours\nlog_file = \"/var/a #b=c\"\n"));
	assert_memory_equal(settings.key_file, folder, strlen(folder));
	assert_string_equal(settings.key_file + strlen(folder), "/My Key#1");
	assert_string_equal(settings.log_file, "/var/a #b=c");
}

TEST(a_bad_line_gets_its_file_line_and_cause)
{
	static const char *const cases[][2] = {
		{ "\r\n# note\r\n\r\ntransport = smh\r\n", ":4: transport: \"smh\" is not valid; use a list" },
		{ "[another]\nspin = soon", ":2: spin: \"soon\" is not valid" },
		{ "prots = 80", ":1: \"prots\" is not a setting; the settings are transport, upgrade_after" },
		{ "ports 80", ":1: expected \"name = value\"" },
		{ "= 80", ":1: expected \"name = value\"" },
		{ "ports = 80\n\nPORTS = 443", ":3: PORTS is already set on line 1" },
		{ "ports = 80 ; 443", ":1: begin a comment after a value with #" },
		{ "ports = \"80", ":1: the closing quote is missing" },
		{ "ports = \"80\", \"443\"", ":1: only a comment may follow the closing quote" },
		{ "[nginx\nspin = 1", ":1: the section's ] is missing" },
		{ "[nginx] spin = 1", ":1: only a comment may follow" },
		{ "[ ]", ":1: a section names programs" },
		{ "[/usr/sbin/nginx]", ":1: a section names programs" },
		{ "[php*]", ":1: a section names programs" },
		{ "config = other.conf", ":1: FABSOCK_CONFIG can only be set in the environment" },
		{ "report = 1,2,3", ":1: FABSOCK_REPORT can only be set in the environment" },
	};

	for (size_t index = 0; index < ARRAY_LENGTH(cases); index++) {
		assert_false(load_file("nginx", cases[index][0]));
		assert_error(cases[index][1]);
	}
	assert_false(load_bytes("nginx", "\xff\xfe#\0\n\0", 6));
	assert_error(":1: it holds a zero byte; save the file as UTF-8");
}

TEST(a_file_that_cannot_serve_is_refused_at_once)
{
	static char text[SETTINGS_FILE_LIMIT + 1];

	memset(text, '\n', sizeof(text));
	memcpy(text + SETTINGS_FILE_LIMIT - 6, "spin=3\n", 7); // NOLINT(bugprone-not-null-terminated-result)
	assert_true(load_bytes("nginx", text, SETTINGS_FILE_LIMIT));
	assert_int_equal(settings.spin, 3);
	assert_false(load_bytes("nginx", text, sizeof(text)));
	assert_error(": cannot be the settings file: it is larger than the limit of 65536 bytes");
	assert_int_equal(unlink(config), 0);
	assert_false(load("FABSOCK_CONFIG", config));
	assert_error(": cannot be the settings file: there is no such file");
	assert_int_equal(mkfifo(config, 0600), 0);
	assert_false(load("FABSOCK_CONFIG", config));
	assert_int_equal(unlink(config), 0);
	assert_error(": cannot be the settings file: it is not a regular file");
	assert_false(load("FABSOCK_CONFIG", folder));
	assert_false(load("FABSOCK_CONFIG", "/dev/zero"));
}

TEST(the_trace_goes_to_its_file_and_keeps_errno)
{
	char path[] = "/tmp/fabsock-log-XXXXXX", text[256] = "";
	struct tuple tuple = tuple_to("::ffff:192.0.2.1", 1, 80);
	int fd = mkstemp(path);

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

TEST(an_alert_survives_a_closed_stderr)
{
	int ends[2], saved = dup(STDERR_FILENO);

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
	/* The tests clear the environment, where cmocka would look for this. */
	cmocka_set_message_output(CM_OUTPUT_TAP);
	return unit_run("settings", make_folder, remove_folder);
}
