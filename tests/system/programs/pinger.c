/* pinger PORT: sends 20,000 messages to an echo server on loopback and checks them. The tests link it statically. */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: pinger PORT");
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_port = htons(atoi(argv[1])),
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	long total = 0, echo;

	if (connect(fd, (struct sockaddr *)&address, sizeof(address)))
		err(1, "connect");
	for (int count = 0; count < 20000; count++, total += sizeof(total))
		if (write(fd, &total, sizeof(total)) < 0 ||
		    recv(fd, &echo, sizeof(echo), MSG_WAITALL) != sizeof(echo) || echo != total)
			errx(1, "the echo differs at byte %ld", total);
	printf("%ld bytes came back\n", total);
	return 0;
}
