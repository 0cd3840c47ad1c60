/* Endpoint addresses. Unused bytes are always zero, so addresses compare and hash as bytes. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

/* A foreign address wraps the name of another provider's endpoint that is not an IP address. */
enum { AF_FOREIGN = 0x4653, FOREIGN_LIMIT = 44, ADDRESS_WIRE_SIZE = 48, ADDRESS_TEXT_SIZE = 112 };

union inet_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct {
		sa_family_t family;
		uint16_t length;
		uint8_t bytes[FOREIGN_LIMIT];
	} foreign;
};

/* Reads at most `limit` bytes, which need not be aligned. Fails if they hold no address. */
bool address_import(union inet_address *address, const void *bytes, size_t limit);
bool address_wrap(union inet_address *address, const void *name, size_t length);
/* As fi_getname: copies what fits and reports the full length. */
int address_export(const union inet_address *address, void *bytes, size_t *length);
socklen_t address_length(const union inet_address *address);
bool address_equal(const union inet_address *a, const union inet_address *b);
bool address_same_host(const union inet_address *a, const union inet_address *b);
uint64_t address_hash(const union inet_address *address);
bool address_is_wildcard(const union inet_address *address);
uint16_t address_port(const union inet_address *address);
void address_set_port(union inet_address *address, uint16_t port);
void address_print(const union inet_address *address, char text[ADDRESS_TEXT_SIZE]);
/* `family` may be AF_UNSPEC. Without a node the result is the wildcard with AI_PASSIVE, and else loopback. */
int address_resolve(union inet_address *address, const char *node, const char *service, int family, int ai_flags);
int address_of_socket(union inet_address *address, int fd);

void address_encode(const union inet_address *address, uint8_t wire[ADDRESS_WIRE_SIZE]);
bool address_decode(union inet_address *address, const uint8_t wire[ADDRESS_WIRE_SIZE]);
