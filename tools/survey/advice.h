/* A row's verdict in words, and the lines that would put its service under fabsock. */
#pragma once

#include "tools/survey/rows.h"

enum { ADVICE_SIZE = 512 };

/* One word, such as "gain", "go" or "short". */
const char *advice_name(const struct survey_row *row);
/* A sentence, which may quote a program's name in any bytes. Returns `text`. */
char *advice_explain(const struct survey_row *row, char text[ADVICE_SIZE]);

struct advice_step {
	char where[ADVICE_SIZE], line[PATH_MAX + 32];
};

/* For a row that would gain. The caller frees them. */
struct advice_step *advice_steps(const struct survey_row *row, size_t *count);
