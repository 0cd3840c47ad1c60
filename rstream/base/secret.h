/* Memory for keys and for streams' bytes. No core dump holds it, and a fork child does not have it. Any thread. */
#pragma once

#include "rstream/base/pool.h"

/* A fork child has to start such a pool anew. */
#define SECRET_POOL_OF(type)                                                                                           \
	{                                                                                                              \
		.size = sizeof(type), .get_pages = secret_pages_get                                                    \
	}

/* Zeroed private pages for pages_put, or NULL. */
void *secret_pages_get(size_t size);
/* The same for a mapping that exists. False if the kernel refuses to keep it from children. */
bool secret_mark(void *pages, size_t size);

/*
 * Around work that copies a key to the stack. No fork comes between the two, and the second wipes the stack that the
 * caller's calls have used. No other lock may be taken meanwhile.
 */
void secret_begin(void);
void secret_end(void);

/* After a cipher has run: wipes so much of the stack below the caller, and the vector registers. */
void secret_wipe_traces(size_t stack);

/* These go byte by byte: libc's would leave the bytes in vector registers, which a core dump holds. */
void secret_copy(void *to, const void *from, size_t size);
bool secret_equal(const void *one, const void *other, size_t size);
