#include "tools/text.h"

#include <stdbool.h>
#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

static bool is_continuation(unsigned char byte)
{
	return (byte & 0xc0) == 0x80;
}

/* The length of the UTF-8 character that the text begins with, or 0. */
static int decode(const char *text, unsigned *code)
{
	static const unsigned smallest[] = { 0, 0, 0x80, 0x800, 0x10000 };
	unsigned char first = *text;
	int length = __builtin_clz(~((unsigned)first << 24));

	*code = first & 0x7f >> length;
	if (!length)
		return 1;
	if (length == 1 || length > 4)
		return 0;
	for (int index = 1; index < length; index++) {
		if (!is_continuation(text[index]))
			return 0;
		*code = *code << 6 | (text[index] & 0x3f);
	}
	bool is_surrogate = *code >= 0xd800 && *code <= 0xdfff;

	return *code >= smallest[length] && *code <= 0x10ffff && !is_surrogate ? length : 0;
}

static bool is_control(unsigned code)
{
	return code < ' ' || (code >= 0x7f && code < 0xa0);
}

/* Prometheus's format has no escape for other controls than the line feed. */
static void print_quoted(FILE *out, const char *text, bool json)
{
	putc('"', out);
	for (int length; *text; text += length ?: 1) {
		unsigned code;

		length = decode(text, &code);
		if (length && (code == '"' || code == '\\'))
			fprintf(out, "\\%c", code);
		else if (length && code == '\n')
			fputs("\\n", out);
		else if (length && !is_control(code))
			fwrite(text, 1, length, out);
		else if (length && json)
			fprintf(out, "\\u%04x", code);
		else
			fputs(REPLACEMENT, out);
	}
	putc('"', out);
}

void print_json_string(const char *text)
{
	print_quoted(stdout, text, true);
}

void print_label_value(FILE *out, const char *text)
{
	print_quoted(out, text, false);
}

char *make_printable(char *text)
{
	for (char *next = text; *next;) {
		unsigned code;
		int length = decode(next, &code);

		if (!length || is_control(code))
			memset(next, '?', length ?: 1);
		next += length ?: 1;
	}
	return text;
}

int text_width(const char *text)
{
	int width = 0;

	for (; *text; text++)
		width += !is_continuation(*text);
	return width;
}
