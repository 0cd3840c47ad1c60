/* Prints text that others have chosen, such as a process's name, so that it stays text. */
#pragma once

#include <stdio.h>

/* In quotes. Bytes that are not UTF-8 become U+FFFD in both. */
void print_json_string(const char *text);
void print_label_value(FILE *out, const char *text);
/* Puts "?" in place of what could steer a terminal, and returns `text`. */
char *make_printable(char *text);
/* In characters, for text that is printable. */
int text_width(const char *text);
