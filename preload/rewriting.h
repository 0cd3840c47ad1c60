/* The preload's part in FABSOCK_REWRITE: it loads the module in rewrite/, serves its calls, and starts the launcher. */
#pragma once

#include <stdbool.h>

/* For the constructor. */
void rewriting_start(void);

/* A program that is about to start. */
struct start_request {
	const char *path;
	bool searched; /* for in PATH */
	char *const *arguments, *const *environment;
	/* Starts another file in its place. Returns 0 if that worked. */
	int (*start)(const struct start_request *request, const char *path, char *const environment[]);
	const void *context;
};

/* True if it is a static Go program, and the launcher has been started for it. */
bool rewriting_launch(const struct start_request *request);
