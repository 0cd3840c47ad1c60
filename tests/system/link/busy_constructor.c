/*
 * With clean_program.c, a plugin whose constructor gets a stream off the kernel and then, still inside dlopen, does
 * what $ACTION names.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words);

__attribute__((constructor)) static void converse(void)
{
	const char *action = secure_getenv("ACTION") ?: "";
	pid_t self = getpid();
	int failed = main(2, (char *[]){ "", "leave-open", NULL });

	if (failed || getpid() != self)
		_exit(failed);
	if (!strcmp(action, "exit"))
		exit(0);
	if (!strcmp(action, "setuid"))
		failed = seteuid(geteuid());
	if (!strcmp(action, "system"))
		failed = system("true"); /* NOLINT(cert-env33-c) */
	if (!strcmp(action, "fork")) {
		pid_t child = fork();

		if (!child)
			_exit(0);
		failed = waitpid(child, NULL, 0) != child;
	}
	if (failed)
		_exit(1);
}
