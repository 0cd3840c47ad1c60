#include "rstream/base/settings_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "rstream/base/parse.h"
#include "rstream/base/sys.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"
#define BETWEEN_PROGRAMS ", \t"

/* The pages stay untouched in a process that finds no file. */
static char buffer[SETTINGS_FILE_LIMIT + 1];

int settings_file_read(struct settings_file *file, const char *path)
{
	/* A pipe would serve only the first process. O_NONBLOCK and pread refuse it without a wait. */
	int fd = sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	size_t length = 0;
	long count = 1;

	if (fd < 0)
		return fd;
	while (length < sizeof(buffer) &&
	       (count = sys(pread64, fd, buffer + length, sizeof(buffer) - length, length)) > 0)
		length += count;
	sys(close, fd);
	if (count)
		return count < 0 ? count : -EFBIG;
	*file = (struct settings_file){ .next = buffer, .end = buffer + length };
	return 0;
}

const char *settings_file_error(int error)
{
	switch (-error) {
	case ENOENT:
	case ENOTDIR:
		return "there is no such file";
	case EACCES:
	case EPERM:
		return "this process may not read it";
	case EISDIR:
	case ESPIPE:
	case ENXIO:
		return "it is not a regular file";
	case EFBIG:
		return "it is larger than the limit of 65536 bytes";
	default:
		return "it cannot be read";
	}
}

static bool starts_with(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
}

/* Pasted text has no-break spaces, and files that were joined have a byte order mark in the middle. */
static void drop_invisibles(char *line)
{
	char *kept = line;

	while (*line) {
		if (starts_with(line, BYTE_ORDER_MARK)) {
			line += strlen(BYTE_ORDER_MARK);
		} else if (starts_with(line, NO_BREAK_SPACE)) {
			line += strlen(NO_BREAK_SPACE);
			*kept++ = ' ';
		} else {
			*kept++ = *line++;
		}
	}
	*kept = '\0';
}

static char *trim(char *text)
{
	char *end = text + strlen(text);

	while (end > text && parse_is_blank(end[-1]))
		*--end = '\0';
	while (parse_is_blank(*text))
		text++;
	return text;
}

/* Returns NULL for a line with a zero byte, as every line of UTF-16 has. */
static char *take_line(struct settings_file *file)
{
	char *line = file->next, *end = line;

	while (end < file->end && *end != '\n' && *end != '\r')
		end++;
	file->next = end + 1 + (end + 1 < file->end && end[0] == '\r' && end[1] == '\n');
	file->line++;
	*end = '\0';
	if (line + strlen(line) != end)
		return NULL;
	drop_invisibles(line);
	return trim(line);
}

static bool is_comment_or_empty(const char *text)
{
	return !*text || *text == '#' || *text == ';';
}

/* These return the problem, or NULL. */
static const char *read_section(struct settings_file *file, char *text)
{
	char *end = strchr(text, ']');

	if (!end)
		return "the section's ] is missing";
	*end = '\0';
	if (!is_comment_or_empty(trim(end + 1)))
		return "only a comment may follow a section's ]";
	if (!text[strspn(text, BETWEEN_PROGRAMS)] || strpbrk(text, "/*?[\"'"))
		return "a section names programs without folder, pattern or quotes, such as [nginx]";
	file->section = text;
	return NULL;
}

static const char *read_quoted(struct settings_file *file, char *text)
{
	char *end = strchr(text + 1, *text);

	if (!end)
		return "the closing quote is missing";
	*end = '\0';
	file->value = text + 1;
	return is_comment_or_empty(trim(end + 1)) ? NULL : "only a comment may follow the closing quote";
}

static const char *read_unquoted(struct settings_file *file, char *text)
{
	for (char *next = text; *next; next++) {
		if (next != text && !parse_is_blank(next[-1]))
			continue;
		/* In "ports = 80 ; 443" it could as well divide a list. */
		if (*next == ';')
			return "begin a comment after a value with #, and divide a list with commas";
		if (*next == '#') {
			*next = '\0';
			break;
		}
	}
	file->value = trim(text);
	return NULL;
}

static const char *read_assignment(struct settings_file *file, char *text)
{
	char *sign = strchr(text, '=');

	if (!sign || sign == text)
		return "expected \"name = value\", \"[program]\" or \"# comment\"";
	*sign = '\0';
	file->name = trim(text);
	text = trim(sign + 1);
	return *text == '"' || *text == '\'' ? read_quoted(file, text) : read_unquoted(file, text);
}

bool settings_file_next(struct settings_file *file)
{
	while (!file->problem && file->next < file->end) {
		char *text = take_line(file);

		if (!text) {
			file->problem = "it holds a zero byte; save the file as UTF-8, not UTF-16";
		} else if (*text == '[') {
			file->problem = read_section(file, text + 1);
		} else if (!is_comment_or_empty(text)) {
			file->problem = read_assignment(file, text);
			return !file->problem;
		}
	}
	return false;
}

bool settings_file_applies(const struct settings_file *file, const char *program)
{
	if (!file->section)
		return true;
	for (const char *name = file->section; *(name += strspn(name, BETWEEN_PROGRAMS));) {
		size_t length = strcspn(name, BETWEEN_PROGRAMS);

		if (parse_is_name(name, length, program))
			return true;
		name += length;
	}
	return false;
}
