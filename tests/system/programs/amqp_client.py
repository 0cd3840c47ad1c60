"""Sends messages through a RabbitMQ queue on a port, and checks each as it comes back. Prints the bytes moved."""

import sys

import pika

COUNT, BODY = 2000, bytes(range(256)) * 16

with pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", int(sys.argv[1]))) as connection:
    channel = connection.channel()
    queue = channel.queue_declare("", exclusive=True).method.queue
    deliveries = channel.consume(queue, auto_ack=True)
    for number in range(COUNT):
        channel.basic_publish("", queue, b"%d" % number + BODY)
        assert next(deliveries)[2] == b"%d" % number + BODY
print(2 * COUNT * len(BODY))
