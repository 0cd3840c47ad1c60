#include "rstream/peer/remote/key.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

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

	if ((size_t)(text->end - text->next) < length || memcmp(text->next, word, length) != 0)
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

bool key_parse(const void *bytes, size_t length, struct key *key)
{
	struct text text = { bytes, (const uint8_t *)bytes + length };
	uint8_t room[KEY_FILE_LIMIT / 2];
	struct key parsed;

	if (length > KEY_FILE_LIMIT)
		return false;
	if (skip(&text, "\xff\xfe"))
		text = narrow(text, false, room);
	else if (skip(&text, "\xfe\xff"))
		text = narrow(text, true, room);
	else
		skip(&text, "\xef\xbb\xbf");
	skip_blanks(&text);

	bool valid = skip(&text, KEY_LABEL) && skip_blanks(&text) && take_key(&text, &parsed);

	skip_blanks(&text);
	valid = valid && text.next == text.end;
	if (valid)
		*key = parsed;
	explicit_bzero(&parsed, sizeof parsed);
	explicit_bzero(room, sizeof room);
	return valid;
}

static bool others_have_access(const struct stat *file)
{
	return file->st_mode & (S_IRWXG | S_IRWXO) || (file->st_uid != 0 && file->st_uid != sys(geteuid));
}

static enum reason read_open_file(int fd, struct key *key)
{
	char text[KEY_FILE_LIMIT + 1];
	struct stat file;

	if (sys(fstat, fd, &file) || !S_ISREG(file.st_mode))
		return REASON_BAD_KEY;
	if (others_have_access(&file))
		return REASON_OPEN_KEY;

	long length = sys(read, fd, text, sizeof text);
	bool valid = length >= 0 && key_parse(text, length, key);

	explicit_bzero(text, sizeof text);
	return valid ? REASON_NONE : REASON_BAD_KEY;
}

enum reason key_read(const char *path, struct key *key)
{
	/* Without O_NONBLOCK a FIFO of that name would hold the caller for ever. */
	int fd = HIDDEN(sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));

	if (fd < 0)
		return fd == -EMFILE || fd == -ENFILE ? REASON_DESCRIPTORS : REASON_NO_KEY;

	enum reason reason = read_open_file(fd, key);

	hidden_close(&fd);
	return reason;
}
