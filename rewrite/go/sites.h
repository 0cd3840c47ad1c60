/* Plans the patches for Go's code. Pure: it only reads the code. */
#pragma once

#include "rewrite/go/tables.h"
#include "rewrite/plan.h"

/*
 * Go's profiler and collector look up the address that a signal interrupted, and end the program if that is padding.
 * So the jump replaces the instructions before the site. That is safe in the few small functions that have sites, where
 * every jump can be seen.
 */
enum reason go_sites_plan(struct plan *plan, const struct go_tables *tables);
