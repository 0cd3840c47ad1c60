/* Plans the patches for compiled code in general. Pure: it only reads the code. */
#pragma once

#include "rewrite/plan.h"
#include "scan/sites.h"

/* Whether the call concerns descriptors, or may. */
bool site_is_wanted(const struct site *site);

/*
 * Nothing tells where such code may jump to. So each instruction keeps its address and its effect: a site becomes a
 * short jump, and the long one goes into padding or into one instruction nearby.
 */
enum reason sites_plan(struct plan *plan, struct code code);
