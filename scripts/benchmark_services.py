"""Times the commands `embed` and `serve`, as users start them.

    python -m scripts.benchmark_services embed|serve|soak FOLDER SENTENCES.tsv

FOLDER is a model that sentence-transformers opens too, such as `benchmark_text prepare` writes.
`embed` compares a corpus with `encode`, and its memory with that for a tenth of the rows.
`serve` has 32 clients send 32 passages in each request, and then one client send short texts.
`soak` mixes bad and oversized requests and dropped connections into that load.
Every vector that the server gives is checked. All traffic stays on loopback. Needs aiohttp.
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import http.client
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from scripts.benchmark_text import corpora, seconds
from tvm_int8cuda import TextModel

PROCESSES, CLIENTS, PASSAGES = 4, 32, 32
BAD = b"{", b'{"inputs": 5}', orjson.dumps({"inputs": ["a"] * 5000}), b" " * (5 << 20)


def command(args: argparse.Namespace, name: str, *rest: object) -> Any:
    words = [
        sys.executable,
        "-m",
        "tvm_int8cuda",
        name,
        args.folder,
        *rest,
        "--device",
        args.device,
    ]
    return psutil.Popen([*map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def time_embed(args: argparse.Namespace, model: TextModel, texts: dict[str, list[str]]) -> None:
    passages = texts["passages"]
    rate = len(passages) / min(seconds(model.encode, passages) for _ in range(3))
    print(f"encode: {rate:.0f} passages a second", flush=True)
    for rows in args.rows // 10, args.rows:
        with tempfile.TemporaryDirectory() as name:
            folder, places = Path(name), np.arange(rows)
            corpus = {"id": places, "text": pa.array(passages).take(places % len(passages))}
            pq.write_table(pa.table(corpus), folder / "in.parquet", use_dictionary=False)
            process = command(args, "embed", folder / "in.parquet", "-o", folder / "out.parquet")
            launched, start, peak = time.perf_counter(), 0.0, 0
            # Start-up ends when the output is opened, and the work when it gets its name.
            while not (folder / "out.parquet").exists():
                assert process.poll() is None, "embed failed"
                start = start or (time.perf_counter() if any(folder.glob(".*.tmp")) else 0)
                peak = max(peak, process.memory_info().rss if start else 0)
                time.sleep(0.02)
            ours = rows / (time.perf_counter() - start)
            assert process.wait() == 0
            assert pq.read_metadata(folder / "out.parquet").num_rows == rows
        print(
            f"embed, {rows} rows: {ours:.0f} a second ({ours / rate:.0%} of encode) after "
            f"{start - launched:.1f} s of start-up, in {peak >> 20} MiB",
            flush=True,
        )


@contextlib.contextmanager
def server(args: argparse.Namespace) -> Iterator[tuple[Any, int]]:
    process = command(args, "serve", "--port", 0)
    try:
        yield process, int(process.stdout.readline().rpartition(b":")[2])
    finally:
        process.terminate()
        process.wait()


def load(
    port: int, passages: list[str], vectors: np.ndarray, duration: float, abuse: float, seed: int
) -> collections.Counter[Any]:
    """One process's clients. A share `abuse` of their requests is bad or dropped."""
    counts: collections.Counter[Any] = collections.Counter()
    rng, url = np.random.default_rng(seed), f"http://127.0.0.1:{port}/embed"
    spread = np.linalg.norm(vectors - vectors.mean(0), axis=1)

    async def drop(body: bytes) -> None:
        """Half of them leave while they send, and half while they wait."""
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST /embed HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body[: len(body) // rng.integers(1, 3)])
        await asyncio.sleep(0.001)
        writer.transport.abort()
        counts["dropped"] += 1

    async def client(session: aiohttp.ClientSession, end: float) -> None:
        while time.monotonic() < end:
            rows = rng.integers(len(passages), size=PASSAGES)
            body = orjson.dumps({"inputs": [passages[row] for row in rows]})
            if (luck := rng.random()) < abuse / 2:
                await drop(body)
                continue
            async with session.post(
                url, data=BAD[rows[0] % len(BAD)] if luck < abuse else body
            ) as got:
                counts[got.status] += 1
                answer = await got.read()
            if got.status == 200:
                errors = np.linalg.norm(np.array(orjson.loads(answer)) - vectors[rows], axis=1)
                # Another text's vector would be off by more than the whole spread.
                counts["wrong vectors"] += int(np.count_nonzero(~(errors < 0.3 * spread[rows])))

    async def clients() -> None:
        async with aiohttp.ClientSession() as session:
            start = time.monotonic()
            await asyncio.gather(
                *(client(session, start + duration) for _ in range(CLIENTS // PROCESSES))
            )
            counts["passages a second"] = round(counts[200] * PASSAGES / (time.monotonic() - start))

    asyncio.run(clients())
    return counts


def time_server(args: argparse.Namespace, model: TextModel, texts: dict[str, list[str]]) -> None:
    passages, is_soak = texts["passages"][:4096], args.what == "soak"
    vectors = model.encode(passages, normalize_embeddings=True)
    duration, abuse = (args.seconds or 300, 0.1) if is_soak else (args.seconds or 5, 0)
    pool = ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn"))
    with server(args) as (process, port), pool:
        given = port, passages, vectors, duration, abuse
        loads = [pool.submit(load, *given, seed) for seed in range(PROCESSES)]
        memory = []
        while wait(loads, duration / 10).not_done:
            memory.append(process.memory_info().rss >> 20)
        counts: collections.Counter[Any] = collections.Counter()
        for each in loads:
            counts.update(each.result())
        print(f"serve, {duration} s: {dict(counts)}; MiB as it went: {memory}", flush=True)

        link = http.client.HTTPConnection("127.0.0.1", port)

        def ask(text: str) -> None:
            link.request("POST", "/v1/embeddings", orjson.dumps({"input": text, "model": "any"}))
            assert orjson.loads(link.getresponse().read())["data"]

        median = statistics.median(seconds(ask, text) for text in texts["short"][:500])
        print(f"one short text: {median * 1e3:.2f} ms at the median", flush=True)
    if not is_soak:
        from sentence_transformers import SentenceTransformer

        peer = SentenceTransformer(str(args.folder), device=args.device).half()
        ways = (functools.partial(peer.encode, batch_size=n) for n in (256, 256, 1024))
        best = min(seconds(way, passages) for way in ways)
        print(f"sentence-transformers in fp16: {len(passages) / best:.0f} passages a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("embed", "serve", "soak"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("sentences", type=Path, help="a sentence at the start of each line")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    texts = corpora(args.sentences, min(args.rows, 20000))
    (time_embed if args.what == "embed" else time_server)(
        args, TextModel(args.folder, args.device), texts
    )


if __name__ == "__main__":
    main()
