"""A process that is no rank. ``python stranger.py call|wait PORT SECONDS``, on loopback only."""

import socket
import sys

import grpc


def call(port, seconds):
    """Whether the server lists its devices."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            return b"CPU" in channel.unary_unary("/tensorflow.WorkerService/GetStatus")(
                b"", seconds
            )
        except grpc.RpcError:
            return False


def wait(port, seconds):
    """Returns once the server has hung up."""
    with socket.create_connection(("127.0.0.1", port), seconds) as caller:
        while caller.recv(1024):
            pass
    return True


if __name__ == "__main__":
    print({"call": call, "wait": wait}[sys.argv[1]](int(sys.argv[2]), float(sys.argv[3])))
