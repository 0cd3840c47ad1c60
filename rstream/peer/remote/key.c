#include "rstream/peer/remote/key.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/secret.h"
#include "rstream/base/sys.h"

#define UTF8_MARK "\xef\xbb\xbf"

struct text {
	const uint8_t *next, *end;
};

static const char digits[] = "0123456789abcdef";

void key_format(const struct key *key, char text[KEY_TEXT_SIZE])
{
	char *next = mempcpy(text, KEY_LABEL " ", sizeof KEY_LABEL);

	for (size_t i = 0; i < KEY_SIZE; i++) {
		*next++ = digits[key->bytes[i] >> 4];
		*next++ = digits[key->bytes[i] & 15];
	}
	*next = '\n';
}

static bool skip(struct text *text, const char *word)
{
	size_t length = strlen(word);

	if ((size_t)(text->end - text->next) < length || !secret_equal(text->next, word, length))
		return false;
	text->next += length;
	return true;
}

/* Text that was pasted from a web page or a chat may have no-break spaces. */
static bool skip_blanks(struct text *text)
{
	const uint8_t *start = text->next;

	while (skip(text, " ") || skip(text, "\t") || skip(text, "\r") || skip(text, "\n") || skip(text, "\xc2\xa0"))
		continue;
	return text->next != start;
}

static int take_digit(struct text *text)
{
	if (text->next == text->end)
		return -1;

	uint8_t letter = *text->next++;
	const char *digit = memchr(digits, letter >= 'A' ? letter | 0x20 : letter, sizeof digits);

	return digit && *digit ? digit - digits : -1;
}

static bool take_key(struct text *text, struct key *key)
{
	for (size_t i = 0; i < KEY_SIZE; i++) {
		int high = take_digit(text), low = take_digit(text);

		if (high < 0 || low < 0)
			return false;
		key->bytes[i] = high << 4 | low;
	}
	return true;
}

/* PowerShell's redirection writes UTF-16. What is not ASCII becomes a byte that no key file holds. */
static struct text narrow(struct text wide, bool big_endian, uint8_t *room)
{
	uint8_t *end = room;

	for (; wide.end - wide.next >= 2; wide.next += 2)
		*end++ = wide.next[!big_endian] || wide.next[big_endian] > 0x7f ? '?' : wide.next[big_endian];
	if (wide.next != wide.end)
		*end++ = '?';
	return (struct text){ room, end };
}

static void skip_comments(struct text *text)
{
	for (skip_blanks(text); skip(text, "#"); skip_blanks(text))
		while (text->next < text->end && *text->next != '\n' && *text->next != '\r')
			text->next++;
}

static unsigned line_at(const uint8_t *start, const uint8_t *at)
{
	unsigned line = 1;

	for (; start < at; start++)
		line += *start == '\n' || (*start == '\r' && start[1] != '\n');
	return line;
}

static bool take_entry(struct text *text, struct key *key)
{
	/* Joining two files leaves the second one's byte order mark here. */
	skip(text, UTF8_MARK);
	return skip(text, KEY_LABEL) && skip_blanks(text) && take_key(text, key) &&
	       (skip_blanks(text) || text->next == text->end);
}

static bool take_entries(struct text text, struct keyring *keys, unsigned *line)
{
	const uint8_t *start = text.next;

	for (skip_comments(&text); text.next < text.end; skip_comments(&text)) {
		*line = line_at(start, text.next);
		if (keys->count == MOST_KEYS || !take_entry(&text, &keys->keys[keys->count++]))
			return false;
	}
	return keys->count;
}

/* Not inlined, so that its stack lies where secret_end wipes. */
__attribute__((noinline)) bool key_parse(const void *bytes, size_t length, struct keyring *keys, unsigned *line)
{
	struct text text = { bytes, (const uint8_t *)bytes + length };
	uint8_t room[KEY_FILE_LIMIT / 2];
	struct keyring parsed = { 0 };

	*line = 0;
	if (length > KEY_FILE_LIMIT)
		return false;
	if (skip(&text, "\xff\xfe"))
		text = narrow(text, false, room);
	else if (skip(&text, "\xfe\xff"))
		text = narrow(text, true, room);
	else
		skip(&text, UTF8_MARK);

	bool valid = take_entries(text, &parsed, line);

	if (valid)
		secret_copy(keys, &parsed, sizeof parsed);
	explicit_bzero(&parsed, sizeof parsed);
	explicit_bzero(room, sizeof room);
	return valid;
}

static enum reason read_open_file(int fd, struct keyring *keys, unsigned *line)
{
	struct stat file;

	if (sys(fstat, fd, &file) || !S_ISREG(file.st_mode))
		return REASON_BAD_KEY;
	if (file.st_mode & (S_IWGRP | S_IRWXO))
		return REASON_OPEN_KEY;
	if (file.st_uid != 0 && file.st_uid != sys(geteuid))
		return REASON_KEY_OWNER;

	char *text = secret_pages_get(KEY_FILE_LIMIT + 1);

	if (!text)
		return REASON_MEMORY;

	long length = sys(read, fd, text, KEY_FILE_LIMIT + 1);

	secret_begin();
	bool valid = length >= 0 && key_parse(text, length, keys, line);

	secret_end();
	pages_put(text, KEY_FILE_LIMIT + 1);
	return valid ? REASON_NONE : REASON_BAD_KEY;
}

enum reason key_read(const char *path, struct keyring *keys, unsigned *line)
{
	/* Without O_NONBLOCK a FIFO of that name would hold the caller for ever. */
	int fd = HIDDEN(sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));

	*line = 0;
	if (sys_lacks_descriptors(fd))
		return REASON_DESCRIPTORS;
	if (fd < 0)
		return fd == -ENOENT || fd == -ENOTDIR ? REASON_NO_KEY : REASON_UNREADABLE_KEY;

	enum reason reason = read_open_file(fd, keys, line);

	hidden_close(&fd);
	return reason;
}
