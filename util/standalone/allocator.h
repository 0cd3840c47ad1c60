/* The module's own malloc, calloc, reallocarray, strdup and free. Nothing outside it is bound to them. */
#pragma once

/* In a fork child: starts an empty heap, since another thread may have been changing the old one. */
void allocator_forget(void);
