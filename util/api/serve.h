/* Acts on what connections report: turns frames and ends into completions, events and accesses to memory. */
#pragma once

#include "util/wire/connection.h"

extern const struct connection_callbacks serve_callbacks;
