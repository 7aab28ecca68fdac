"""A TCP relay on loopback that holds up each request: python -m tests.slow_link PORT TO_PORT SECONDS"""

import asyncio
import sys


class _Side(asyncio.Protocol):
    def __init__(self, delay):
        self.delay, self.other = delay, None

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if self.delay:
            asyncio.get_running_loop().call_later(self.delay, self.other.transport.write, data)
        else:
            self.other.transport.write(data)

    def connection_lost(self, error):
        if self.other:
            self.other.transport.close()


async def relay(port, to_port, delay):
    loop, joining = asyncio.get_running_loop(), set()

    class Client(_Side):
        def connection_made(self, transport):
            super().connection_made(transport)
            transport.pause_reading()
            joining.add(task := loop.create_task(self.join()))
            task.add_done_callback(joining.discard)

        async def join(self):
            _, self.other = await loop.create_connection(lambda: _Side(0), "127.0.0.1", to_port)
            self.other.other = self
            self.transport.resume_reading()

    await (await loop.create_server(lambda: Client(delay), "127.0.0.1", port, backlog=256)).serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
