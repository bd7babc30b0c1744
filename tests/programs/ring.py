"""Ranks that each send a block to the first over TCP, in pieces of CHUNK bytes that are acknowledged.

Larger pieces are truly faster, and ranks that disagree on CHUNK fail. Ranks of one node also meet in /dev/shm.
"""

import hashlib
import os
import socket
import sys
import time

BLOCK = 1 << 16
rank, size, node = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "NODEID"))
chunk = int(sys.argv[sys.argv.index("--chunk") + 1] if "--chunk" in sys.argv else os.environ.get("CHUNK", 1024))
address = ("127.0.0.1", int(os.environ["RING_PORT"]))
if os.environ.get("FAULT") == "crash" and rank == size - 1:
    sys.exit(7)
if os.path.exists("hang") and "GITM_SPOOL" not in os.environ:
    os.system("sleep 986")


def connect():
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.01)


if size > int(os.environ["SLURM_STEP_NUM_NODES"]):  # two tasks a node
    mark = f"/dev/shm/ring-{address[1]}-{node}"
    if os.environ["SLURM_LOCALID"] == "0":
        os.mknod(mark)
    else:
        while not os.path.exists(mark):
            time.sleep(0.01)
        os.unlink(mark)

with socket.create_server(address) if rank == 0 else connect() as own:
    peers = [own.accept()[0] for _ in range(size - 1)] if rank == 0 else [own]
    for peer in peers:
        peer.sendall(b"%8d" % chunk)
        assert int(peer.recv(8, socket.MSG_WAITALL)) == chunk, "the ranks disagree"
    began, digest = time.monotonic(), hashlib.sha256()
    for peer in peers:
        for _ in range(BLOCK // chunk):
            if rank:
                peer.sendall(bytes(chunk))
                peer.recv(1)
            else:
                digest.update(peer.recv(chunk, socket.MSG_WAITALL))
                time.sleep(0.002)  # a distant peer's round trip
                peer.sendall(b".")
    seconds = time.monotonic() - began

with open(f"rank-{rank}.txt", "w") as out:
    out.write(digest.hexdigest() + ("!" if os.environ.get("FAULT") == "wrong" and rank == size - 1 else ""))
with open("calls", "a") as calls:
    calls.write("ran\n")
print(f"rank={rank} chunk={chunk}" + ("" if rank else f" items={BLOCK} seconds={seconds:.6f}"))
