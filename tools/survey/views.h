/* The ways in which fabsock survey prints its rows. */
#pragma once

#include "tools/survey/rows.h"

void survey_print_table(const struct survey_row *rows, size_t count);
void survey_print_json(const struct survey_row *rows, size_t count);
