/* From the stub of a site into the library, on the caller's stack. */
#pragma once

/* Keeps every register and flag that the instruction keeps. Leaves rcx 0 if the call was made, with its result in rax.
 */
void site_entry(void) __attribute__((visibility("hidden")));
