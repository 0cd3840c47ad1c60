#include "rstream/base/parse.h"

#include <string.h>

bool parse_is_blank(char character)
{
	return character == ' ' || (character >= '\t' && character <= '\r');
}

static bool is_digit(char character)
{
	return character >= '0' && character <= '9';
}

static bool is_one_of(char character, const char *set)
{
	return character && strchr(set, character);
}

static const char *skip_blanks(const char *text)
{
	while (parse_is_blank(*text))
		text++;
	return text;
}

static char lower_case(char character)
{
	return character >= 'A' && character <= 'Z' ? character - 'A' + 'a' : character;
}

static char in_name(char character)
{
	return character == '-' ? '_' : lower_case(character);
}

bool parse_is_name(const char *text, size_t length, const char *name)
{
	size_t same = 0;

	while (same < length && name[same] && in_name(text[same]) == in_name(name[same]))
		same++;
	return same == length && !name[same];
}

static void add_character(char *item, size_t *length, char character)
{
	if (*length == ITEM_SIZE - 1) {
		memset(item + *length - 3, '.', 3);
		return;
	}
	item[(*length)++] = lower_case(character);
}

bool parse_item(const char **list, char item[ITEM_SIZE])
{
	const char *next = *list;
	size_t length = 0;

	while (*next == ',' || parse_is_blank(*next))
		next++;
	while (*next && *next != ',') {
		char character = *next++;
		const char *after = skip_blanks(next);

		add_character(item, &length, character);
		/* "::" begins and ends IPv6 addresses, and joins nothing. */
		bool joins_next =
			is_one_of(character, "-/!") || (character == ':' && length > 1 && item[length - 2] != ':');
		bool is_joined = is_one_of(*after, "-/") || (after[0] == ':' && after[1] != ':');

		if (after != next && !joins_next && !is_joined)
			break;
		next = after;
	}
	item[length] = '\0';
	*list = next;
	return length;
}

void parse_word(const char *text, char word[ITEM_SIZE])
{
	size_t length = 0;

	for (text = skip_blanks(text); *text;) {
		const char *after = skip_blanks(text + 1);

		add_character(word, &length, *text);
		text = !*after || (is_digit(*text) && !is_digit(*after)) ? after : text + 1;
	}
	word[length] = '\0';
}

static bool take_number(const char **text, uint64_t limit, uint64_t *number)
{
	const char *start = *text;

	for (*number = 0; is_digit(**text); ++*text)
		if (__builtin_mul_overflow(*number, 10, number) ||
		    __builtin_add_overflow(*number, **text - '0', number))
			return false;
	return *text != start && *number <= limit;
}

bool parse_number(const char *text, uint64_t limit, uint64_t *number)
{
	return take_number(&text, limit, number) && !*text;
}

bool parse_size(const char *text, uint64_t *bytes)
{
	static const char units[] = "kmgt";
	unsigned shift = 0;

	if (!take_number(&text, UINT64_MAX, bytes))
		return false;
	if (is_one_of(*text, units)) {
		shift = 10 * (strchr(units, *text++) - units + 1);
		text += *text == 'i';
	}
	text += *text == 'b';
	return !*text && !__builtin_mul_overflow(*bytes, UINT64_C(1) << shift, bytes);
}

bool parse_switch(const char *text, bool *on)
{
	static const char *const words[] = { "0", "1", "off", "on", "no", "yes", "false", "true" };

	for (size_t index = 0; index < ARRAY_LENGTH(words); index++) {
		if (strcmp(text, words[index]) == 0) {
			*on = index % 2;
			return true;
		}
	}
	return false;
}

bool parse_ports(const char *text, uint16_t *first, uint16_t *last)
{
	uint64_t low, high;

	if (!take_number(&text, UINT16_MAX, &low) || !low)
		return false;
	high = low;
	if (*text && (*text != '-' || !parse_number(text + 1, UINT16_MAX, &high)))
		return false;
	*first = low;
	*last = high;
	return low <= high;
}

bool path_is_of_process(const char *path)
{
	return !strncmp(path, "/proc/", strlen("/proc/")) || !strncmp(path, "/dev/fd/", strlen("/dev/fd/"));
}
