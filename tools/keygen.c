#include "tools/keygen.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "rstream/base/settings.h"
#include "rstream/peer/remote/key.h"
#include "tools/host_folder.h"

static const char usage[] = "Usage: fabsock keygen [FILE]\n"
			    "\n"
			    "Writes a new secret key, with mode 0600. Streams between two hosts are\n"
			    "accelerated only if both have the same key, so make it once and copy it.\n"
			    "\n"
			    "FILE defaults to FABSOCK_KEY_FILE, or else to fabsock/key under\n"
			    "XDG_CONFIG_HOME (~/.config). A file that exists is never overwritten.\n"
			    "Programs whose user has no such file use " HOST_KEY_FILE ".\n";

static int make_folders_for(const char *path)
{
	char folder[PATH_MAX];

	if (snprintf(folder, sizeof folder, "%s", path) >= (int)sizeof folder)
		return -ENAMETOOLONG;
	for (char *slash = strchr(folder + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
		*slash = '\0';
		if (mkdir(folder, 0700) && errno != EEXIST)
			return -errno;
		*slash = '/';
	}
	return 0;
}

static int write_new_key(int fd)
{
	char text[KEY_TEXT_SIZE];
	struct key key;

	if (getentropy(&key, sizeof key) || fchmod(fd, 0600))
		return -errno;
	key_format(&key, text);

	ssize_t written = write(fd, text, sizeof text);

	if (written != sizeof text)
		return written < 0 ? -errno : -ENOSPC;
	return fsync(fd) ? -errno : 0;
}

static int create_key_file(const char *path)
{
	bool is_hosts = strncmp(path, HOST_FOLDER "/", strlen(HOST_FOLDER "/")) == 0;
	int error = (is_hosts ? host_folder_make() : 0) ?: make_folders_for(path);

	if (error)
		return error;

	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (fd < 0)
		return -errno;
	error = write_new_key(fd);
	close(fd);
	if (error)
		unlink(path);
	return error;
}

static const char *default_path(void)
{
	char error[512];

	if (!settings_load(error, sizeof error))
		fprintf(stderr, "fabsock keygen: %s\n", error);
	else if (!settings.key_file[0])
		fputs("fabsock keygen: there is no home folder: name a file, or set FABSOCK_KEY_FILE\n", stderr);
	else
		return settings.key_file;
	return NULL;
}

int keygen_main(int argc, char **argv)
{
	if (argc == 2 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)) {
		fputs(usage, stdout);
		return 0;
	}
	if (argc > 2 || (argc == 2 && (argv[1][0] == '-' || !argv[1][0]))) {
		fprintf(stderr, "fabsock keygen: unexpected argument '%s'\n%s", argv[argc - 1], usage);
		return 2;
	}

	const char *path = argc == 2 ? argv[1] : default_path();

	if (!path)
		return 1;

	int error = create_key_file(path);

	if (error == -EEXIST)
		fprintf(stderr, "fabsock keygen: %s exists and was left alone; remove it first to make a new key\n",
			path);
	else if (error)
		fprintf(stderr, "fabsock keygen: cannot write %s: %s\n", path, strerror(-error));
	else
		printf("Wrote %s. Copy it to each other host, with mode 0600.\n", path);
	if (!error && argc == 1 && !settings.key_file_named && !access(HOST_KEY_FILE, F_OK))
		puts("Your programs now use it in place of " HOST_KEY_FILE ".");
	return error != 0;
}
