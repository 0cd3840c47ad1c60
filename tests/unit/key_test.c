/* Reading key files. */
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include "rstream/peer/remote/key.h"
#include "tests/lib/unit.h"

#define HEX "000102030405060708090a0b0c0d0e0ff0e1d2c3b4a5968778695a4b3c2d1e0f"
#define OTHER "ff0102030405060708090a0b0c0d0e0ff0e1d2c3b4a5968778695a4b3c2d1e0f"

static const struct key expected = { "\x00\x01\x02\x03\x04\x05\x06\x07\x08\x09\x0a\x0b\x0c\x0d\x0e\x0f"
				     "\xf0\xe1\xd2\xc3\xb4\xa5\x96\x87\x78\x69\x5a\x4b\x3c\x2d\x1e\x0f" };
static unsigned line;
static char path[] = "/tmp/fabsock-key-XXXXXX";

static void assert_key(const void *text, size_t length)
{
	struct keyring keys = { 0 };

	assert_true(key_parse(text, length, &keys, &line));
	assert_int_equal(keys.count, 1);
	assert_memory_equal(keys.keys, &expected, sizeof expected);
}

TEST(stored_version_1_is_read_and_written)
{
	char name[PATH_MAX], stored[KEY_FILE_LIMIT], written[KEY_TEXT_SIZE];

	snprintf(name, sizeof name, "%s/tests/unit/data/key-1", getenv("srcdir") ?: ".");

	int fd = open(name, O_RDONLY);

	assert_int_equal(read(fd, stored, sizeof stored), KEY_TEXT_SIZE);
	close(fd);
	assert_key(stored, KEY_TEXT_SIZE);
	key_format(&expected, written);
	assert_memory_equal(written, stored, KEY_TEXT_SIZE);
}

TEST(copies_made_by_people_are_read)
{
	static const char *const copies[] = {
		"fabsock-key-1 " HEX,
		"fabsock-key-1 " HEX "\r\n",
		"fabsock-key-1 " HEX " \t \n\n",
		"\xef\xbb\xbf" KEY_LABEL " " HEX "\r\n",
		"\n  fabsock-key-1\n" HEX "\r",
		"fabsock-key-1\xc2\xa0" HEX,
		"fabsock-key-1 000102030405060708090A0B0C0D0E0FF0E1D2C3B4A5968778695A4B3C2D1E0F",
	};

	for (size_t i = 0; i < ARRAY_LENGTH(copies); i++)
		assert_key(copies[i], strlen(copies[i]));
}

TEST(utf_16_is_read_in_both_orders)
{
	uint16_t wide[] = u"\ufefffabsock-key-1 " HEX "\r\n";

	assert_key(wide, sizeof wide - 2);
	for (size_t i = 0; i < ARRAY_LENGTH(wide); i++)
		wide[i] = __builtin_bswap16(wide[i]);
	assert_key(wide, sizeof wide - 2);
}

TEST(damaged_text_is_refused)
{
	static const char whole[] = "fabsock-key-1 " HEX;
	static const char *const damaged[] = {
		HEX,
		"fabsock-key-2 " HEX,
		"fabsock-key-10 " HEX,
		"fabsock-key-1" HEX,
		"fabsock-key-1 " HEX "0",
		"fabsock-key-1 g00102030405060708090a0b0c0d0e0ff0e1d2c3b4a5968778695a4b3c2d1e0f",
		"fabsock-key-1 " HEX "\nfabsock-key-1 " HEX "0",
		"fabsock-key-1 " HEX "fabsock-key-1 " HEX,
		"# fabsock-key-1 " HEX,
	};
	struct keyring keys = { 0 };

	for (size_t i = 0; i < ARRAY_LENGTH(damaged); i++)
		assert_false(key_parse(damaged[i], strlen(damaged[i]), &keys, &line));
	for (size_t length = 0; length < strlen(whole); length++)
		assert_false(key_parse(whole, length, &keys, &line));
	assert_memory_equal(&keys, &(struct keyring){ 0 }, sizeof keys);
}

TEST(several_keys_are_read_and_a_bad_line_is_named)
{
	static const char good[] =
		"# old\r\nfabsock-key-1 " OTHER " # until May\r\n#fabsock-key-1 00\r\n\xef\xbb\xbf" KEY_LABEL " " HEX;
	static const char bad[] = "# old\r\n\r\nfabsock-key-1 " HEX "\rfabsock-key-1 00\n";
	char many[MOST_KEYS + 1][KEY_TEXT_SIZE];
	struct keyring keys;

	assert_true(key_parse(good, strlen(good), &keys, &line));
	assert_int_equal(keys.count, 2);
	assert_int_equal(keys.keys[0].bytes[0], 0xff);
	assert_memory_equal(&keys.keys[1], &expected, sizeof expected);
	assert_false(key_parse(bad, strlen(bad), &keys, &line));
	assert_int_equal(line, 4);
	for (int i = 0; i <= MOST_KEYS; i++)
		key_format(&expected, many[i]);
	assert_true(key_parse(many, sizeof many - KEY_TEXT_SIZE, &keys, &line));
	assert_false(key_parse(many, sizeof many, &keys, &line));
	assert_int_equal(line, MOST_KEYS + 1);
}

static enum reason read_with(const char *text, mode_t mode, uid_t owner)
{
	struct keyring keys = { 0 };

	unlink(path);

	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);

	assert_int_equal(write(fd, text, strlen(text)), strlen(text));
	assert_int_equal(fchmod(fd, mode) | fchown(fd, owner, -1), 0);
	close(fd);

	enum reason reason = key_read(path, &keys, &line);

	assert_int_equal(memcmp(keys.keys, &expected, sizeof expected) == 0, reason == REASON_NONE);
	return reason;
}

TEST(files_give_their_reasons)
{
	static const char good[] = "fabsock-key-1 " HEX "\n";
	struct keyring keys;

	assert_int_equal(read_with(good, 0600, getuid()), REASON_NONE);
	assert_int_equal(read_with(good, 0400, getuid()), REASON_NONE);
	assert_int_equal(read_with(good, 0440, getuid()), REASON_NONE);
	assert_int_equal(read_with(good, 0640, getuid()), REASON_NONE);
	assert_int_equal(read_with(good, 0660, getuid()), REASON_OPEN_KEY);
	assert_int_equal(read_with(good, 0604, getuid()), REASON_OPEN_KEY);
	assert_int_equal(read_with(good, 0602, getuid()), REASON_OPEN_KEY);
	assert_int_equal(read_with("", 0600, getuid()), REASON_BAD_KEY);
	if (chown(path, 65534, -1) == 0 && getuid() == 0)
		assert_int_equal(read_with(good, 0600, 65534), REASON_KEY_OWNER);
	unlink(path);
	assert_int_equal(key_read(path, &keys, &line), REASON_NO_KEY);
	assert_int_equal(key_read("", &keys, &line), REASON_NO_KEY);
	assert_int_equal(key_read("/", &keys, &line), REASON_BAD_KEY);
	assert_int_equal(mkfifo(path, 0600), 0);
	assert_int_equal(key_read(path, &keys, &line), REASON_BAD_KEY);
}

int main(void)
{
	close(mkstemp(path));

	int failed = unit_run("key", NULL, NULL);

	unlink(path);
	return failed;
}
