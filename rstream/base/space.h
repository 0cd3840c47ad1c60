/*
 * The library's share of a finite RLIMIT_AS or RLIMIT_DATA: a sixteenth of what the program itself leaves free. Any
 * thread, inside the guard, with no lock from hidden_lock on.
 */
#pragma once

#include "rstream/base/common.h"

/* RLIMIT_DATA counts only private mappings. */
enum space_kind { SPACE_SHARED, SPACE_PRIVATE };

/* Asked before mapping. */
bool space_take(size_t size, enum space_kind kind);
void space_give(size_t size, enum space_kind kind);
/* For addresses that are never given back, and that a fork child inherits. */
bool space_take_for_good(size_t size);

/* What libc and the dynamic linker map for us. It is counted once, by estimate, and for good. */
enum space_need {
	SPACE_THREAD, /* the service thread's stack, and the first pools */
	SPACE_HEAP, /* that thread's malloc arena, which comes with its first dlopen; and libsodium */
	SPACE_BUNDLED_PROVIDER, /* its module and its heap */
	SPACE_LIBFABRIC, /* with its providers */
	SPACE_NEEDS
};

bool space_allow(enum space_need need);

bool space_has_room(size_t size);
bool space_has_private_room(size_t size);
/* Whether links should be given up: the library has twice its share, as a limit fell or the program grew. */
bool space_is_exceeded(void);
void space_note_new_limit(void);
/* In a fork child. */
void space_forget(void);
